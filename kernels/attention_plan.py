"""Cuts a step's attention into pieces of work, once on the host for all layers.

A piece is (first token, tokens, row, key start, key stop); its last token attends to the keys before `key stop`. A
sequence with several new tokens is cut into *tiles* of tokens. One with a single new token is cut into *splits* of its
keys, so that even one sequence fills the GPU, and a *merge* (token, first split, splits) joins them. Unused entries are
zeros, which lets one CUDA graph serve every step that fits its `PlanSize`.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from moeray.kernels.platform import Platform
from moeray.kernels.tiles import Tiles, tile_table

PIECE_FIELDS, MERGE_FIELDS = 5, 3
# A lone token with up to this many keys has tiles of its own. Small ones leave room for the next kernels to start.
SHORT_KEYS = 2048


class AttentionPlan(NamedTuple):
    tiles: Tensor
    splits: Tensor
    merges: Tensor
    is_long: bool = True  # as in `PlanSize`
    beside: str = ""  # as in `Geometry`


class PlanSize(NamedTuple):
    """Upper bounds on a step."""

    tokens: int
    singles: int  # sequences with one new token
    chunks: int  # sequences with more
    is_long: bool = True

    @classmethod
    def of(cls, tokens: int, singles: int, chunks: int, longest: int) -> "PlanSize":
        return cls(tokens, singles, chunks, is_long=tokens != 1 or longest > SHORT_KEYS)


class Geometry(NamedTuple):
    """One rank's attention."""

    heads: int
    kv_heads: int
    width: int
    page_size: int
    dtype: torch.dtype
    narrow: torch.dtype | None = None  # the cache's type, if it has 8 bits
    beside: str = ""  # the kind of its weights, whose kernels share the processors with a short step's

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    def suits_hopper(self, platform: Platform) -> bool:
        """Whether `hopper_attention` takes the chunks."""
        shapes_fit = self.width in (64, 128, 256) and self.page_size >= 64 and self.dtype.itemsize == 2
        return platform.capability == 90 and shapes_fit and not platform.deterministic

    def tiles(self, platform: Platform, singles: int = 0, is_long: bool = True) -> Tiles:
        """For chunks; or, given their number, for single tokens, with the `programs_each` processor should get."""
        rows, stages = triton.next_power_of_2(self.group), 3 if self.dtype.itemsize == 2 or self.width <= 64 else 1
        tiles = {"BLOCK_N": min(self.page_size, 64 if self.width <= 128 else 32), "num_warps": 4, "num_stages": stages}
        case = (*self[:4], self.narrow or self.dtype)
        if not singles and self.suits_hopper(platform):
            return {"BLOCK_M": 128}
        if not singles:
            default = tiles | {"BLOCK_M": max(rows, 64), "num_warps": 4 if self.width <= 128 else 8}
            return tile_table(platform).get("attention", *case, default=default)
        default = tiles | {"BLOCK_M": max(rows, 16), "num_stages": 2 * stages - 1, "programs_each": 3, "PAGES_AHEAD": 1}
        if self.narrow:  # widening makes a block's work longer than its load, so more programs beat more stages
            programs = 4 if self.width <= 128 else 3
            default |= {"BLOCK_N": min(self.page_size, 64), "num_stages": stages, "programs_each": programs}
        tiles = tile_table(platform).get("split_attention", *case, "few" if singles <= 8 else "many", default=default)
        if is_long:
            return tiles
        return tile_table(platform).get("split_attention", *case, self.beside, "short", default=tiles)


def plan_attention(
    rows: np.ndarray, counts: np.ndarray, lengths: np.ndarray, size: PlanSize, geometry: Geometry, platform: Platform
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The arrays of an `AttentionPlan`, where `rows[i]` reaches `lengths[i]` tokens by computing `counts[i]`."""
    if platform.deterministic:  # splits would add in another order than tiles
        size = PlanSize(size.tokens, 0, size.singles + size.chunks)
    firsts = np.cumsum(counts) - counts
    single = counts == 1 if size.singles else np.zeros(len(counts), bool)
    tiles = _tiles(firsts[~single], rows[~single], counts[~single], lengths[~single], size, geometry, platform)
    return tiles, *_splits(firsts[single], rows[single], lengths[single], size, geometry, platform)


def _tiles(
    firsts: np.ndarray, rows: np.ndarray, counts: np.ndarray, lengths: np.ndarray,
    size: PlanSize, geometry: Geometry, platform: Platform,
) -> np.ndarray:  # fmt: skip
    if not size.chunks:
        return np.zeros((0, PIECE_FIELDS), np.int32)
    height = geometry.tiles(platform)["BLOCK_M"] // geometry.group
    owner, index = enumerate_runs(-(-counts // height))
    tokens = np.minimum(counts[owner] - index * height, height)
    stops = (lengths - counts)[owner] + index * height + tokens
    tiles = np.stack([firsts[owner] + index * height, tokens, rows[owner], 0 * stops, stops], axis=1)
    return _padded(tiles[np.argsort(-stops)], size.tokens // height + size.chunks)  # longest first: the tail is short


def _splits(
    tokens: np.ndarray, rows: np.ndarray, lengths: np.ndarray, size: PlanSize, geometry: Geometry, platform: Platform
) -> tuple[np.ndarray, np.ndarray]:
    if not size.singles:
        return np.zeros((0, PIECE_FIELDS), np.int32), np.zeros((0, MERGE_FIELDS), np.int32)
    tiles = geometry.tiles(platform, size.singles, size.is_long)
    keys, wanted = tiles["BLOCK_N"], max(tiles["programs_each"] * platform.processors // geometry.kv_heads, 1)
    order = np.argsort(-lengths)
    tokens, rows, lengths = tokens[order], rows[order], lengths[order]
    blocks = -(-lengths // keys)
    parts = np.clip(blocks * wanted // max(blocks.sum(), 1), 1, blocks)  # each gets its share of the programs
    owner, index = enumerate_runs(parts)
    starts, stops = ((index + end) * blocks[owner] // parts[owner] * keys for end in (0, 1))
    splits = np.stack([tokens[owner], np.ones_like(owner), rows[owner], starts, np.minimum(stops, lengths[owner])], 1)
    merges = np.stack([tokens, np.cumsum(parts) - parts, parts], axis=1)
    return _padded(splits, wanted + size.singles - 1), _padded(merges, size.singles)


def enumerate_runs(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these lengths laid end to end: each element's run, and its index inside that run."""
    run = np.repeat(np.arange(len(lengths)), lengths)
    return run, np.arange(len(run)) - (np.cumsum(lengths) - lengths)[run]


def _padded(entries: np.ndarray, room: int) -> np.ndarray:
    padded = np.zeros((room, entries.shape[1]), np.int32)
    padded[: len(entries)] = entries
    return padded
