"""Packs tokens into the messages that go to their experts' ranks, and unpacks them there.

Here a *slot* is a rank's room for one expert. Slots are numbered over all ranks, and a busy expert may fill several.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from moeray.kernels.launch import kernel, launch, release_next, wait_for_inputs
from moeray.kernels.quantize import fit_fp8, quantize_reference

ALIGNMENT = 16  # bytes


class Format(NamedTuple):
    """A message is a row of bytes: a token's values, their scales if in FP8, its slots, and their weights."""

    width: int
    top_k: int
    dtype: torch.dtype  # before packing and after
    fp8_group: int = 0  # values that share a scale, or 0 to send them as they are

    @property
    def fields(self) -> list[tuple[torch.dtype, int]]:
        scales = self.width // self.fp8_group if self.fp8_group else 0
        values = torch.float8_e4m3fn if scales else self.dtype
        return [(values, self.width), (torch.float32, scales), (torch.int32, self.top_k), (torch.float32, self.top_k)]

    @property
    def size(self) -> int:
        return triton.cdiv(sum(dtype.itemsize * count for dtype, count in self.fields), ALIGNMENT) * ALIGNMENT

    def views(self, messages: Tensor) -> list[Tensor]:
        views, start = [], 0
        for dtype, count in self.fields:
            views.append(messages.view(dtype)[:, start // dtype.itemsize :][:, :count])
            start += dtype.itemsize * count
        return views


def _arguments(format: Format, messages: Tensor) -> tuple[list[Tensor | None], dict[str, int]]:
    values, scales, *routing = format.views(messages)
    group = format.fp8_group or 128
    sizes = {
        "WIDTH": format.width, "TOP_K": format.top_k, "VALUES": values.stride(0), "WORDS": format.size // 4,
        "GROUP": group, "GROUPS": triton.next_power_of_2(triton.cdiv(format.width, group)),
        "BLOCK_K": triton.next_power_of_2(format.top_k),
    }  # fmt: skip
    return [values, scales if format.fp8_group else None, *routing], sizes


def pack_reference(
    x: Tensor, experts: Tensor, weights: Tensor, copies: Tensor, own: range, turn: int, format: Format
) -> Tensor:
    x, experts, weights = (part[own.start : own.stop] for part in (x, experts, weights))
    messages = x.new_zeros(len(own), format.size, dtype=torch.uint8)
    values, scales, slots, shares = format.views(messages)
    if format.fp8_group:
        values[: len(x)], scales[: len(x)] = quantize_reference(x, format.fp8_group)
    else:
        values[: len(x)] = x
    copy = (turn + torch.arange(len(x), device=x.device)[:, None]) % copies[experts, 0]
    slots[:] = pad(copies[experts, 1 + copy].where(experts >= 0, -1), (0, 0, 0, len(own) - len(x)), value=-1)
    shares[: len(x)] = weights
    return messages


@kernel(pack_reference)
def pack(x: Tensor, experts: Tensor, weights: Tensor, copies: Tensor, own: range, turn: int, format: Format) -> Tensor:
    """A message for each of the tokens `own` of x [tokens, width]. Those past its end choose no slot, which is -1.

    A row of `copies` is the number of slots that hold an expert, and then those slots. Tokens take them in turn, and
    the first token has `turn`.
    """
    messages = x.new_empty(len(own), format.size, dtype=torch.uint8)
    fields, sizes = _arguments(format, messages)
    launch(
        _pack, (len(own),), messages, *fields, x, experts, weights, copies, own.start, len(x), turn,
        COPIES=copies.shape[1], **sizes,
    )  # fmt: skip
    return messages


@triton.jit(do_not_specialize=["first", "tokens", "turn"])
def _pack(
    messages: tl.tensor, values: tl.tensor, scales: tl.tensor, slots: tl.tensor, shares: tl.tensor, x: tl.tensor,
    experts: tl.tensor, weights: tl.tensor, copies: tl.tensor, first: int, tokens: int, turn: int, COPIES: tl.constexpr,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, VALUES: tl.constexpr, WORDS: tl.constexpr, GROUP: tl.constexpr,
    GROUPS: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row, group, choice = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS), tl.arange(0, BLOCK_K)
    column, token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :], first + row
    wait_for_inputs(OVERLAP)
    vector = tl.load(x + token * WIDTH + column, (column < WIDTH) & (token < tokens), 0.0)
    if scales is None:
        tl.store(values + row * VALUES + column, vector, column < WIDTH)
    else:
        scaled, scale = fit_fp8(vector.to(tl.float32))
        tl.store(values + row * VALUES + column, scaled, column < WIDTH)
        tl.store(scales + row * WORDS + group, scale, group < WIDTH // GROUP)

    live = (choice < TOP_K) & (token < tokens)
    expert = tl.load(experts + token * TOP_K + choice, live, -1)
    copy = (turn + tl.program_id(0)) % tl.load(copies + expert * COPIES, expert >= 0, 1)
    slot = tl.load(copies + expert * COPIES + 1 + copy, expert >= 0, -1)
    tl.store(slots + row * WORDS + choice, slot, choice < TOP_K)
    tl.store(shares + row * WORDS + choice, tl.load(weights + token * TOP_K + choice, live, 0.0), choice < TOP_K)


def unpack_reference(messages: Tensor, first_slot: int, loads: Tensor, format: Format) -> tuple[Tensor, Tensor, Tensor]:
    x, scales, slots, shares = format.views(messages)
    if format.fp8_group:
        x = x.float() * scales.repeat_interleave(format.fp8_group, 1)
    local = slots - first_slot
    is_own = (local >= 0) & (local < len(loads))
    loads += local[is_own].bincount(minlength=len(loads))
    return x.to(format.dtype).contiguous(), local.where(is_own, -1), shares.contiguous()


@kernel(unpack_reference)
def unpack(messages: Tensor, first_slot: int, loads: Tensor, format: Format) -> tuple[Tensor, Tensor, Tensor]:
    """(x, experts, weights) for a rank that has `len(loads)` slots, from `first_slot` on. Other ranks' become -1.

    It adds to `loads` the tokens that chose each slot. The x of a token that chose none of them is undefined.
    """
    x = messages.new_empty(len(messages), format.width, dtype=format.dtype)
    experts, weights = (x.new_empty(len(x), format.top_k, dtype=dtype) for dtype in (torch.int32, torch.float32))
    fields, sizes = _arguments(format, messages)
    launch(_unpack, (len(x),), x, experts, weights, loads, *fields, first_slot, SLOTS=len(loads), **sizes)
    return x, experts, weights


@triton.jit(do_not_specialize=["first_slot"])
def _unpack(
    x: tl.tensor, experts: tl.tensor, weights: tl.tensor, loads: tl.tensor, values: tl.tensor, scales: tl.tensor,
    slots: tl.tensor, shares: tl.tensor, first_slot: int, SLOTS: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr,
    VALUES: tl.constexpr, WORDS: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr, BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    release_next(OVERLAP)
    row, group, choice = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS), tl.arange(0, BLOCK_K)
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    wait_for_inputs(OVERLAP)
    local = tl.load(slots + row * WORDS + choice, choice < TOP_K, -1) - first_slot
    is_own = (local >= 0) & (local < SLOTS)
    tl.store(experts + row * TOP_K + choice, tl.where(is_own, local, -1), choice < TOP_K)
    tl.store(weights + row * TOP_K + choice, tl.load(shares + row * WORDS + choice, choice < TOP_K), choice < TOP_K)
    tl.atomic_add(loads + local, is_own.to(tl.int64), is_own, sem="relaxed")
    if tl.max(is_own.to(tl.int32)) > 0:
        vector = tl.load(values + row * VALUES + column, column < WIDTH).to(tl.float32)
        if scales is not None:
            vector *= tl.load(scales + row * WORDS + group, group < WIDTH // GROUP)[:, None]
        tl.store(x + row * WIDTH + column, vector, column < WIDTH)
