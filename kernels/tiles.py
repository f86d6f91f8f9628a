"""Tile sizes: measured ones from `tuned/`, which `benchmarks.tune` writes, or else the kernel's own default."""

import functools
import json
from pathlib import Path

from moeray.kernels.platform import Platform

Tiles = dict[str, int]


def table_path(platform: Platform) -> Path:
    return Path(__file__).parent / "tuned" / f"{platform.name.lower().replace(' ', '-')}.json"


class TileTable:
    """Maps a case, such as `matvec bfloat16 5120x2048`, to its tiles. It remembers what it was asked, for tuning."""

    def __init__(self, path: Path) -> None:
        self.tuned: dict[str, Tiles] = json.loads(path.read_text()) if path.exists() else {}
        self.asked: dict[str, Tiles] = {}

    def get(self, *case: object, default: Tiles) -> Tiles:
        key = " ".join(map(str, case)).replace("torch.", "")
        self.asked[key] = tiles = self.tuned.get(key, default)
        return tiles


@functools.cache
def tile_table(platform: Platform) -> TileTable:
    return TileTable(table_path(platform))
