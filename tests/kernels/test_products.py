import pytest
import torch

from moeray.kernels.experts import run_experts, run_experts_reference
from moeray.kernels.linear import linear, linear_reference, norm_linear, norm_linear_reference
from moeray.kernels.matrix import Matrix
from moeray.kernels.norm import Norm
from moeray.kernels.tiles import TileTable
from tests.cases import slow_but
from tests.devices import HALF, ON_GPU, TOLERANCES, assert_close
from tests.tiny_models import to_block_fp8

# The references keep activations exact. Rounding them to e4m3's 3 bits adds about 2.6% to each product that they pass.
FP8_TOLERANCE = 0.06
FORMATS = {"full": (torch.float32, None), "half": (HALF, None), "fp8": (HALF, 128), "fine_fp8": (HALF, 64)}


def random_matrix(shape, dtype, block):
    weight = torch.randn(shape) / shape[-1] ** 0.5
    return Matrix(*to_block_fp8(weight, block)[:2]) if block else Matrix(weight.to(dtype))


@pytest.mark.parametrize("tokens", [1, 5, 150])
@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize("kind", FORMATS)
def test_linear_matches_its_reference(tokens, is_gated, kind):
    dtype, block = FORMATS[kind]
    rows, columns = (256, 384) if block else (138, 576)
    x, matrix = torch.randn(tokens, columns, dtype=dtype), random_matrix((rows, columns), dtype, block)
    tolerance = FP8_TOLERANCE if block and tokens > 1 else None
    assert_close(linear(x, matrix, is_gated), linear_reference(x, matrix, is_gated), tolerance)


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_the_reference_is_right_in_bfloat16_on_any_cpu(monkeypatch, has_bfloat16):
    monkeypatch.setattr("moeray.kernels.cpu_products.HAS_BFLOAT16", has_bfloat16)
    x, weights = torch.randn(3, 64, device="cpu").bfloat16(), torch.randn(2100, 64, device="cpu").bfloat16()
    assert_close(linear_reference(x, Matrix(weights)), x.double() @ weights.double().T)


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize(("is_gated", "kind"), [(False, "full"), (True, "half"), (False, "fp8")])
def test_norm_linear_matches_its_reference(tokens, is_gated, kind):
    dtype, block = FORMATS[kind]
    branch, residual = torch.randn(2, tokens, 640, dtype=dtype)
    arguments = (
        branch,
        residual,
        Norm(torch.randn(640, dtype=dtype), 1e-2, 0.5),
        random_matrix((128, 640), dtype, block),
    )
    (out, normed, summed), expected = norm_linear(*arguments, is_gated), norm_linear_reference(*arguments, is_gated)
    assert_close(out, expected[0], FP8_TOLERANCE if block and tokens > 1 else None)
    assert_close(normed, expected[1])
    assert_close(summed, expected[2])


@pytest.mark.parametrize("tokens", slow_but([1, 2, 9, 100], 1, 9, 100))
@pytest.mark.parametrize("kind", FORMATS)
def test_experts_match_their_reference(tokens, kind):
    dtype, block = FORMATS[kind]
    hidden, inner = (256, 128) if block else (144, 88)
    gate_up, down = random_matrix((6, 2 * inner, hidden), dtype, block), random_matrix((6, hidden, inner), dtype, block)
    experts = torch.rand(tokens, 5).topk(3).indices.int()  # the last expert gets nothing
    experts[::4, 1] = experts[5:6] = -1
    arguments = torch.randn(tokens, hidden, dtype=dtype), experts, torch.rand(tokens, 3), gate_up, down
    assert_close(
        run_experts(*arguments), run_experts_reference(*arguments), FP8_TOLERANCE if block and tokens > 2 else None
    )


@pytest.mark.parametrize("eighths", [3, 8])
def test_fetching_the_next_matrix_changes_no_bit(monkeypatch, eighths):
    gate_up, down, ahead = (random_matrix(shape, HALF, None) for shape in ((2, 176, 144), (2, 144, 88), (300, 144)))
    arguments = torch.randn(1, 144, dtype=HALF), torch.tensor([[1, 0]]).int(), torch.rand(1, 2), gate_up, down
    choices = {"ahead": {"eighths": eighths}}
    monkeypatch.setattr(TileTable, "get", lambda self, name, *case, default: default | choices.get(name, {}))
    assert torch.equal(run_experts(*arguments, ahead=ahead), run_experts(*arguments))


@pytest.mark.parametrize("tokens", [1, 5, *[100, 4096] * ON_GPU])
def test_fp8_with_a_factor_for_each_row_matches_its_reference(tokens):
    gate_up, down = (
        random_matrix((2, rows, columns), HALF, 128)._replace(factors=2 * torch.rand(2, rows, 1))
        for rows, columns in ((256, 256), (256, 128))
    )
    x, experts = torch.randn(tokens, 256, dtype=HALF), torch.randint(2, (tokens, 1), dtype=torch.int32)
    arguments = x, experts, torch.rand(tokens, 1), gate_up, down
    assert_close(run_experts(*arguments), run_experts_reference(*arguments), FP8_TOLERANCE if tokens > 2 else None)


@pytest.mark.parametrize("choice", [{"SPLITS": 2}, {"programs_each": 1}], ids=["split", "persistent"])
@pytest.mark.parametrize("kind", ["half", "fp8"])
def test_what_tuning_may_choose_gives_the_same_product(monkeypatch, choice, kind):
    dtype, block = FORMATS[kind]
    x, matrix = torch.randn(20, 512, dtype=dtype), random_matrix((384, 512), dtype, block)
    choices = {"own": {"kernel": 1}, "matmul": choice}
    monkeypatch.setattr(TileTable, "get", lambda self, name, *case, default: default | choices.get(name, {}))
    assert_close(linear(x, matrix), linear_reference(x, matrix), FP8_TOLERANCE if block else None)


@pytest.mark.skipif(not ON_GPU, reason="too slow for the interpreter")
@pytest.mark.parametrize("tokens", [1, 2, 32, 256, 512, 1000, 4096])
@pytest.mark.parametrize("kind", ["half", "fp8"])
def test_tuned_tiles_match_the_references_at_real_shapes(tokens, kind):
    dtype, block = FORMATS[kind]
    gate_up, down = random_matrix((128, 1536, 2048), dtype, block), random_matrix((128, 2048, 768), dtype, block)
    x = torch.randn(tokens, 2048, dtype=dtype)
    experts = torch.rand(tokens, 128).topk(8).indices.int() - 9
    arguments = x, experts.clamp(min=-1), torch.rand(tokens, 8), gate_up, down
    tolerance = FP8_TOLERANCE if block else TOLERANCES[dtype]
    assert_close(run_experts(*arguments), run_experts_reference(*arguments), tolerance)
    for shape, is_gated in ((5120, 2048), False), ((2048, 4096), False), ((4096, 12288), False), ((24576, 4096), True):
        arguments = torch.randn(tokens, shape[1], dtype=dtype), random_matrix(shape, dtype, block), is_gated
        assert_close(linear(*arguments), linear_reference(*arguments), tolerance)
