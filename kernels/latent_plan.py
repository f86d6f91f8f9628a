"""Plans latent attention: its tiles and splits, and which chunks have their keys and values expanded first.

Expanding a key costs as much as 170 queries save by it, and takes room. So that a CUDA graph can hold the step, that
room depends on the step's size alone; a chunk whose context does not fit in it attends to the latents themselves.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moeray.kernels.attention_plan import Geometry, PlanSize, enumerate_runs
from moeray.kernels.platform import Platform
from moeray.kernels.tiles import Tiles

EXPANDED_KEYS = 128  # in a block
KEYS_EACH_TOKEN = 64  # of room, at most
HOPPER_WIDTHS = (512, 64, 128, 128)  # latent, rotary key, a head's own key, its value
TILE_TOKENS, SPLIT_HEADS = 128, 64  # that one program takes on Hopper


class LatentGeometry(Geometry):
    """A tile has one head's tokens. `kv_heads` counts the programs that share a split, and `width` is an entry's."""

    @classmethod
    def of(cls, heads: int, width: int, page_size: int, dtype: torch.dtype) -> "LatentGeometry":
        return cls(heads, -(-heads // SPLIT_HEADS), width, page_size, dtype)

    @property
    def group(self) -> int:
        return 1

    def tiles(self, platform: Platform, singles: int = 0, is_long: bool = True) -> Tiles:
        # A processor holds one program. With a few more programs than processors, 150 streams took 27% longer.
        programs_each = 4 if 1 < singles * self.kv_heads / platform.processors < 1.5 else 1
        return {"BLOCK_M": TILE_TOKENS, "BLOCK_N": min(self.page_size, 64), "programs_each": programs_each}


class Expansion(NamedTuple):
    starts: Tensor  # for each row, where its keys start in the room, or -1
    blocks: Tensor  # [room / EXPANDED_KEYS, (row, first key, key stop)]
    counts: Tensor  # (blocks in use, chunks that were left out)


def plan_expansion(
    rows: np.ndarray, counts: np.ndarray, lengths: np.ndarray, size: PlanSize, table_rows: int, longest: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The arrays of an `Expansion` for these chunks. Those with most new tokens have most to gain, and come first."""
    keys = min(KEYS_EACH_TOKEN * size.tokens, longest + size.tokens) if size.chunks else 0
    room = -(-keys // EXPANDED_KEYS) + size.chunks
    starts, blocks, used = np.full(table_rows, -1, np.int32), np.zeros((room, 3), np.int32), 0
    taken, needs = [], -(-lengths // EXPANDED_KEYS)
    for chunk in np.argsort(-counts):
        if used + needs[chunk] <= room:
            starts[rows[chunk]], used = used * EXPANDED_KEYS, used + needs[chunk]
            taken.append(chunk)
    owner, index = enumerate_runs(needs[taken])
    blocks[:used] = np.stack([rows[taken][owner], index * EXPANDED_KEYS, lengths[taken][owner]], axis=1)
    return starts, blocks, np.array([used, len(rows) - len(taken)], np.int32)
