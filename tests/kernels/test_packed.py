import dataclasses

import pytest
import torch

from moeray.kernels.codes import BITS, levels, midpoint, pack
from moeray.kernels.experts import run_experts, run_experts_reference
from moeray.kernels.linear import linear, linear_reference, norm_linear, norm_linear_reference
from moeray.kernels.matrix import Matrix
from moeray.kernels.norm import Norm
from moeray.kernels.platform import platform_of
from tests.cases import slow_but
from tests.devices import DEVICE, HALF, ON_GPU, assert_close

# (code, the columns that share a scale or 0 for all, the type of scales, the type of activations, whether it has zeros)
FORMS = {
    "int4": ("int4", 64, HALF, HALF, False),
    "int4_zeros": ("int4", 32, torch.float16, torch.float16, True),
    "int8": ("int8", 0, torch.float32, torch.float32, False),
    "mxfp4": ("fp4", 32, torch.uint8, HALF, False),
    "nvfp4": ("fp4", 16, torch.uint8, HALF, False),
    "fp8": ("fp8", 32, torch.uint8, HALF, False),
}
if ON_GPU:  # bfloat16 has instructions of its own
    FORMS |= {"int8_half": ("int8", 0, HALF, HALF, False), "int4_half_zeros": ("int4", 64, HALF, HALF, True)}


def random_matrix(form, *shape):
    """Every code is as likely, and neighbouring scales differ."""
    code, group, scale_type, _, has_zeros = FORMS[form]
    codes = torch.randint(1 << BITS[code], shape, dtype=torch.uint8)
    if code == "fp8":
        codes[codes & 127 == 127] = 0  # not a number
    groups, factors = (*shape[:-1], shape[-1] // (group or shape[-1])), None
    size = 1 / (levels(code, codes.flatten()[:4096]).std() * shape[-1] ** 0.5)
    scales = size * (0.5 + torch.rand(groups))
    if form == "nvfp4":
        factors = size * (1 + torch.rand(*shape[:-1], 1)) / 100
        scales = (scales / factors).to(torch.float8_e4m3fn).view(torch.uint8)
    elif scale_type == torch.uint8:
        scales = scales.log2().round() + 127
    zeros = (midpoint(code) + torch.randint(-3, 4, groups)).to(scale_type) if has_zeros else None
    return Matrix(pack(codes, code), scales.to(scale_type), zeros, factors, code)


@pytest.mark.parametrize("form", FORMS)
def test_linear_matches_its_reference(form):
    matrix = random_matrix(form, 44, 320)
    for tokens, is_gated in (1, False), (5, True), (70, False):
        x = torch.randn(tokens, 320, dtype=FORMS[form][3])
        assert_close(linear(x, matrix, is_gated), linear_reference(x, matrix, is_gated))


@pytest.mark.parametrize("form", slow_but(FORMS, "nvfp4"))
def test_experts_match_their_reference(form):
    gate_up, down = random_matrix(form, 3, 128, 64), random_matrix(form, 3, 64, 64)
    for tokens in 1, 4:
        experts = torch.rand(tokens, 3).topk(3).indices.int()
        experts[::4, 1] = -1
        arguments = torch.randn(tokens, 64, dtype=FORMS[form][3]), experts, torch.rand(tokens, 3), gate_up, down
        assert_close(run_experts(*arguments, limit=0.7), run_experts_reference(*arguments, limit=0.7))


def test_a_norm_is_fused_into_a_product_of_several_pieces():
    (branch, residual), gains = torch.randn(2, 1, 17 << 10, dtype=HALF), torch.randn(17 << 10, dtype=HALF)
    arguments = branch, residual, Norm(gains, 1e-2, 0.5), random_matrix("int4", 12, 17 << 10), True
    for actual, expected in zip(norm_linear(*arguments), norm_linear_reference(*arguments), strict=True):
        assert_close(actual, expected)


def test_a_deterministic_platform_gives_a_token_the_same_bits_alone():
    x, matrix = torch.randn(70, 320, dtype=HALF), random_matrix("int4", 44, 320)
    with dataclasses.replace(platform_of(DEVICE), deterministic=True).active():
        assert torch.equal(linear(x, matrix)[66:67], linear(x[66:67].clone(), matrix))


def test_the_limit_caps_the_gate_from_above_and_up_on_both_sides():
    x, identity = torch.tensor([[3.0, -3.0, 0.5, 0.5, 0.5, 0.5, 3.0, -3.0]], dtype=HALF), torch.eye(8, dtype=HALF)
    expected = torch.nn.functional.silu(torch.tensor([[1.0, -3.0, 0.5, 0.5]])) * torch.tensor([0.5, 0.5, 1.0, -1.0])
    assert_close(linear_reference(x, Matrix(identity), True, limit=1.0), expected)
    assert_close(linear(x.repeat(2, 1), Matrix(identity), True, limit=1.0), expected.repeat(2, 1))


@pytest.mark.skipif(not ON_GPU, reason="only tensor cores run beside the unpacking")
@pytest.mark.parametrize("form", ["fp8", "int4"])
def test_programs_that_share_a_multiprocessor_do_not_spoil_their_weights(form):
    x, matrix = torch.randn(256, 1280, dtype=HALF), random_matrix(form, 32768, 1280)
    assert_close(linear(x, matrix), linear_reference(x, matrix))


@pytest.mark.skipif(not ON_GPU, reason="too slow for the interpreter")
@pytest.mark.parametrize(
    ("form", "hidden", "inner", "top_k"), [("int4", 2048, 768, 8), ("mxfp4", 4096, 2048, 6), ("mxfp4", 5120, 2304, 6)]
)
@pytest.mark.parametrize("tokens", [1, 2, 8, 64, 1000])
def test_real_shapes_match_the_references(form, hidden, inner, top_k, tokens):
    gate_up, down = random_matrix(form, 10, 2 * inner, hidden), random_matrix(form, 10, hidden, inner)
    x, experts = torch.randn(tokens, hidden, dtype=HALF), torch.rand(tokens, 10).topk(top_k).indices.int()
    arguments = x, experts, torch.rand(tokens, top_k), gate_up, down
    assert_close(run_experts(*arguments), run_experts_reference(*arguments))
    assert_close(linear(x, gate_up.of_expert(0)), linear_reference(x, gate_up.of_expert(0)))


@pytest.mark.skipif(not ON_GPU, reason="too slow for the interpreter")
@pytest.mark.parametrize("tokens", [1, 32, 1000])
def test_attention_in_int8_matches_the_reference_at_real_shapes(tokens):
    for rows, columns in (5120, 2048), (2048, 4096):
        x, matrix = torch.randn(tokens, columns, dtype=HALF), random_matrix("int8_half", rows, columns)
        assert_close(linear(x, matrix), linear_reference(x, matrix))
