"""Dense products."""

import torch
from torch import Tensor

from moeray.kernels.activation import swiglu, swiglu_reference
from moeray.kernels.launch import kernel
from moeray.kernels.matmul import matmul
from moeray.kernels.matrix import Matrix
from moeray.kernels.matvec import matvec
from moeray.kernels.norm import Norm, add_norm_quantize, add_norm_reference
from moeray.kernels.platform import platform_of
from moeray.kernels.tiles import tile_table


def linear_reference(x: Tensor, matrix: Matrix, is_gated: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    weights = matrix.dequantized(x.dtype)
    if x.is_cpu and len(x) > 2 and x.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        # torch would read the weights again for each row. For 16 rows on an AVX2 core, widening them is 4 times faster.
        out = torch.cat([part.float() @ x.float().T for part in weights.split(1024)]).T.to(x.dtype).contiguous()
    else:
        # oneDNN repacks the weights at each call. For one bf16 row it read 3 GB/s on a core, and torch's own code 12.
        with torch.backends.mkldnn.flags(enabled=len(x) > 3, deterministic=None, allow_tf32=None, fp32_precision=None):
            out = torch.nn.functional.linear(x, weights)
    return (swiglu_reference(out) if is_gated else out).to(dtype or x.dtype)


@kernel(linear_reference, by_token=[0])
def linear(x: Tensor, matrix: Matrix, is_gated: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    """x [tokens, K] times `matrix` [N, K] transposed; if `is_gated`, silu(gate) * up of the result's two halves."""
    if platform_of(x.device).deterministic:
        return matmul(x, matrix, is_gated=is_gated, dtype=dtype)
    if len(x) == 1:
        return matvec(x, matrix, is_gated=is_gated, dtype=dtype)
    if matrix.scales is not None or _beats_cublas(len(x), matrix, is_gated):
        return matmul(x, matrix, is_gated=is_gated, dtype=dtype)
    out = torch.mm(x, matrix.values.T) if dtype in (None, x.dtype) else torch.mm(x, matrix.values.T, out_dtype=dtype)
    return swiglu(out) if is_gated else out


def _beats_cublas(tokens: int, matrix: Matrix, is_gated: bool) -> bool:
    """Where tuning found so: our kernel overlaps its neighbours and fuses the activation, and cuBLAS does neither."""
    table, shape = tile_table(platform_of(matrix.values.device)), "x".join(map(str, matrix.values.shape))
    size = next((size for size in (16, 32, 64, 256, 1024) if tokens <= size), "more")
    return bool(table.get("own", matrix.values.dtype, shape, is_gated, size, default={"kernel": 0})["kernel"])


def norm_linear_reference(
    branch: Tensor,
    residual: Tensor,
    norm: Norm,
    matrix: Matrix,
    is_gated: bool = False,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    normed, summed = add_norm_reference(branch, residual, norm)
    return linear_reference(normed, matrix, is_gated, dtype), normed, summed


@kernel(norm_linear_reference, by_token=[0, 1])
def norm_linear(
    branch: Tensor,
    residual: Tensor,
    norm: Norm,
    matrix: Matrix,
    is_gated: bool = False,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`add_norm`, then `linear`: (product, normed, new residual). For one token it is one launch."""
    if len(branch) > 1 or platform_of(branch.device).deterministic:
        group = 0 if matrix.scales is None else matrix.block[1]
        normed, summed, quantized = add_norm_quantize(branch, residual, norm, group)
        if quantized:
            return matmul(quantized, matrix, is_gated=is_gated, dtype=dtype or normed.dtype), normed, summed
        return linear(normed, matrix, is_gated, dtype), normed, summed
    normed, summed = torch.empty_like(branch), torch.empty_like(branch)
    out = matvec(branch, matrix, is_gated=is_gated, dtype=dtype, norming=(residual, norm, normed, summed))
    return out, normed, summed
