"""The experts of a mixture-of-experts layer."""

from collections import Counter

import torch
from torch import Tensor

from moeray.kernels.activation import swiglu_reference
from moeray.kernels.cpu_products import product_reference
from moeray.kernels.launch import kernel
from moeray.kernels.matmul import gated_experts, matmul, rows_in_tile
from moeray.kernels.matrix import Matrix
from moeray.kernels.matvec import matvec, mix_matvec
from moeray.kernels.permute import mix, permute
from moeray.kernels.platform import platform_of

# Up to here tokens seldom share an expert, so sorting them saves less than it costs.
UNSORTED_TOKENS = 2
LARGE_EXPERT = 2 << 20  # bytes of a packed down matrix; at 4 MiB, mixing in a launch of its own saved 7%
UNEVENNESS = 1.4  # a busy expert's tokens over the mean


def run_experts_reference(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    load: float | None = None,
    limit: float = 0.0,
    ahead: Matrix | None = None,
) -> Tensor:
    chosen, slots = experts.flatten().sort(stable=True)
    loads = Counter(chosen.tolist())
    slots = slots[loads.pop(-1, 0) :]
    if not loads:
        return torch.zeros_like(x)

    def each(rows: Tensor, stack: Matrix) -> Tensor:
        parts = zip(rows.split_with_sizes(list(loads.values())), loads, strict=True)
        if stack.scales is None:  # a step has thousands of these products, and making a Matrix for each would show
            return torch.cat([product_reference(part, stack.values[e]) for part, e in parts])
        return torch.cat([product_reference(part, stack.of_expert(e).dequantized(x.dtype)) for part, e in parts])

    tokens = slots // experts.shape[1]
    outputs = each(swiglu_reference(each(x.index_select(0, tokens), gate_up), limit), down)
    weighted = outputs * weights.take(slots)[:, None]
    total = (
        weighted.sum(0, keepdim=True) if len(x) == 1 else weighted.new_zeros(x.shape).index_add_(0, tokens, weighted)
    )
    return total.to(x.dtype)


@kernel(run_experts_reference, by_token=[0, 1, 2])
def run_experts(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    load: float | None = None,
    limit: float = 0.0,
    ahead: Matrix | None = None,
) -> Tensor:
    """For each token of x [tokens, H], the sum of weight * down[e] (silu(gate[e] x) * up[e] x) over its experts e.

    `experts` and `weights` are [tokens, top_k], and expert -1 adds nothing. `gate_up` is [E, 2 * I, H] with the gate
    first, and `down` is [E, H, I]. `load` is an expert's mean number of tokens, for when many choices are -1.
    For `limit`, see `swiglu`. `ahead` is the next product's matrix, and changes no result.
    """
    if len(x) <= UNSORTED_TOKENS and not platform_of(x.device).deterministic:
        hidden = matvec(x, gate_up, is_gated=True, limit=limit, experts=experts, ahead=ahead)
        if down.code and down.values[0].nbytes > LARGE_EXPERT:
            return mix(matvec(hidden, down, experts=experts.view(-1, 1)), experts, weights)
        return mix_matvec(hidden, down, experts, weights)
    count = len(down.values)
    order = permute(experts, count, rows_in_tile(UNEVENNESS * (load or experts.numel() / count), gate_up))
    inner = gated_experts(x, gate_up, limit, order)
    return mix(matmul(inner, down, dtype=x.dtype, order=order), experts, weights)
