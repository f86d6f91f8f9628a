import pytest
import torch

from moeray.kernels.activation import swiglu, swiglu_reference
from moeray.kernels.norm import Norm, add_norm, add_norm_reference
from moeray.kernels.quantize import quantize, quantize_reference
from moeray.kernels.rope import rotate_and_store, rotate_and_store_reference
from tests.devices import assert_close


@pytest.mark.parametrize("width", [576, 2048])
def test_add_norm_matches_its_reference(dtype, width):
    branch, residual = torch.randn(2, 5, width, dtype=dtype)
    norm = Norm(torch.randn(width, dtype=dtype), 1e-2, 0.22)
    for actual, expected in zip(
        add_norm(branch, residual, norm), add_norm_reference(branch, residual, norm), strict=True
    ):
        assert_close(actual, expected)


def test_swiglu_matches_its_reference(dtype):
    x = 3 * torch.randn(3, 2 * 1536, dtype=dtype)
    assert_close(swiglu(x), swiglu_reference(x))


@pytest.mark.parametrize("group", [32, 128])
def test_quantize_matches_its_reference(dtype, group):
    x = torch.randn(7, 384, dtype=dtype) * torch.logspace(-2, 2, 7, dtype=dtype)[:, None]
    x[3, :group] = 0
    (values, scales), (expected_values, expected_scales) = quantize(x, group), quantize_reference(x, group)
    torch.testing.assert_close(scales, expected_scales)
    assert_close(values.float(), expected_values.float(), 0.01)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "normed"), [(32, 4, 128, True), (9, 3, 64, False), (2, 1, 80, True)]
)
def test_rotate_and_store_matches_its_reference(dtype, heads, kv_heads, width, normed):
    qkv = torch.randn(5, (heads + 2 * kv_heads) * width, dtype=dtype)
    positions, slots = torch.tensor([[7, 8, 0, 99, -1], [23, 24, 48, 3, 0]], dtype=torch.int32)
    turn = torch.rand(100, width // 2) * 6
    angles, norm = (
        torch.cat([turn.cos(), turn.sin()], 1),
        Norm(torch.randn(2, width, dtype=dtype), 1e-2) if normed else None,
    )
    cache, expected_cache = torch.zeros(2, 4, 2, kv_heads, 16, width, dtype=dtype)
    queries = rotate_and_store(qkv.clone(), cache, positions.clone(), slots.clone(), angles, norm)
    expected = rotate_and_store_reference(qkv.clone(), expected_cache, positions, slots, angles, norm)
    assert_close(queries[:4], expected[:4])
    assert_close(cache, expected_cache)
    assert not cache[0, :, :, 0].any(), "the padding token wrote to its slot"


def test_what_is_not_finite_never_reaches_the_cache(dtype):
    qkv, cache = torch.randn(1, 3 * 32, dtype=dtype), torch.zeros(1, 2, 1, 16, 32, dtype=dtype)
    qkv[0, 40], qkv[0, 70] = torch.nan, torch.inf
    zero = torch.zeros(1, dtype=torch.int32)
    rotate_and_store(qkv, cache, zero, zero, torch.rand(1, 32), None)
    assert cache.isfinite().all()
    assert cache.any()
