"""The CPU's bfloat16 products, by whichever of torch's ways is quickest."""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import linear

ON_X86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
# oneDNN also offers to emulate bfloat16 with plain AVX-512, where a prompt takes 2.4 times as long as in float32.
HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported() if ON_X86 else torch.ops.mkldnn._is_mkldnn_bf16_supported()

_packed: dict[tuple[int, torch.Size], Tensor] = {}  # by a matrix's address and shape


def keep_packed(weights: Iterable[Tensor]) -> None:
    """Keeps a second copy of these matrices, or stacks of them, which must not change afterwards.

    Torch otherwise lays a matrix out anew for each product, which takes as long as a product of a few rows.
    """
    for tensor in weights:
        if ON_X86 and HAS_BFLOAT16 and tensor.dtype == torch.bfloat16 and tensor.dim() in (2, 3) and tensor.numel():
            for matrix in tensor.view(-1, *tensor.shape[-2:]):
                _packed[key := (matrix.data_ptr(), matrix.shape)] = torch.ops.mkldnn._reorder_linear_weight(matrix, 4)
                weakref.finalize(tensor, _packed.pop, key, None)


def product_reference(x: Tensor, weights: Tensor) -> Tensor:
    """x times `weights` transposed."""
    if x.dtype != torch.bfloat16 or not x.is_cpu or not len(x):
        return linear(x, weights)
    if (packed := _packed.get((weights.data_ptr(), weights.shape))) is not None:
        return torch.ops.mkldnn._linear_pointwise.default(x, packed, None, "none", [], "")
    if len(x) > 2 and not HAS_BFLOAT16:  # torch would read the weights for each row: 4 times slower for 16
        columns = x.float().T
        return torch.cat([part.float() @ columns for part in weights.split(1024)]).T.to(x.dtype).contiguous()
    if len(x) <= 2 and torch.backends.mkldnn.enabled:  # torch's own code does not repack
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        try:
            return linear(x, weights)
        finally:
            torch.backends.mkldnn.enabled = True  # type: ignore[assignment]
    return linear(x, weights)
