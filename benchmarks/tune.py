"""Usage: python -m benchmarks.tune MODEL [STEP...]

Finds the fastest tiles for MODEL's shapes on this GPU, and adds them to the table in kernels/tuned/; delete a line
there to tune it again. Each candidate is timed inside a CUDA graph of several whole layers: kernels overlap, so one
timed alone would mislead.
"""

import contextlib
import functools
import itertools
import json
import math
import statistics
import sys
from collections.abc import Iterator

import torch
from triton.runtime.errors import OutOfResources

from benchmarks.steps import build_runner, prepare
from moeray.kernels.codes import BITS
from moeray.kernels.launch import compiling
from moeray.kernels.platform import platform_of
from moeray.kernels.tiles import Tiles, table_path, tile_table
from moeray.workers.batch import size_of
from moeray.workers.graphs import Graphs
from moeray.workers.rows import Work
from moeray.workers.runner import Runner
from moeray.workers.warmup import load_kernels

LAYERS = 10  # their weights far outgrow the L2 cache
CHOICES = ("own", "height")  # cases that decide which other cases a step meets
# The first step to meet a case tunes it.
ORDER = ["decode_32k", "decode_1", "prefill_8k", "decode_32", "decode_256", "prefill_512"]


def grid(current: Tiles, **choices: tuple[int, ...]) -> Iterator[Tiles]:
    return (current | dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values()))


def candidates(case: str, current: Tiles) -> list[Tiles]:
    name, first, *rest = case.split()
    size = 1 if "float8" in first else 2
    if first in BITS and name not in ("height", "ahead"):
        return packed_candidates(name, current, rest, BITS[first])
    if name.endswith("matvec"):
        output_bytes = size * math.prod(map(int, rest[0].split("x")[2:]))
        tiles = grid(current, BLOCK_N=(1, 2, 4, 8, 16), num_warps=(2, 4, 8, 16))
        return [t for t in tiles if 16 <= t["BLOCK_N"] * output_bytes / (32 * t["num_warps"]) <= 512]
    if name.endswith("matmul"):
        return list(matmul_candidates(current, [*map(int, rest[0].split("x"))], int(rest[-1]), size, name != "matmul"))
    if name == "ahead":
        return list(grid(current, eighths=(0, 1, 2, 3, 4, 6, 8)))
    if name == "merge":
        return list(grid(current, BLOCK_S=(32, 64, 256), BLOCK_D=(16, 32, 64), num_warps=(1, 2, 4)))
    if rest[-1:] == ["short"]:
        tiles = grid(current, BLOCK_N=(16, 32, 64), num_warps=(1, 2, 4), num_stages=(1, 3), programs_each=(1, 2, 4))
        return [t for t in tiles if t["BLOCK_N"] * t["programs_each"] == 64 and t["BLOCK_N"] <= 32 * t["num_warps"]]
    if name == "own":
        return [{"kernel": 1}] if rest[-2] == "True" or rest[-1] in ("16", "32", "64") else []
    if name == "height":
        return [
            {"BLOCK_M": height}
            for height in (16, 32, 64, 128)
            if 1 <= int(rest[-1]) / height <= (4 if height > 32 else 2)
        ]
    if name == "delta_scan":
        shapes = [{"BLOCK_V": values, "num_warps": warps} for values, warps in ((32, 4), (64, 4), (64, 8), (128, 8))]
        return [tiles for shape in shapes for tiles in grid(current | shape, num_stages=(2, 3))]
    if name.startswith("delta"):
        return list(grid(current, num_warps=(4, 8) if name in ("delta_rule", "delta_solve") else (1, 2, 4, 8)))
    if name == "attention":
        heights = [{"BLOCK_M": m, "num_warps": warps} for m, warps in ((64, 4), (128, 4), (128, 8), (256, 8))]
        return [
            t for height in heights for t in grid(current | height, BLOCK_N=(64, int(rest[2])), num_stages=(2, 3, 5))
        ]
    return list(grid(current, num_stages=(3, 5, 7), programs_each=(1, 2, 3, 4), PAGES_AHEAD=(0, 1, 2)))


def packed_candidates(name: str, current: Tiles, case: list[str], bits: int) -> list[Tiles]:
    if name.endswith("matvec"):
        *_, rows_each, columns = map(int, case[0].split("x"))
        warps = -(-columns * bits // 4096) * (rows_each if name == "mix_matvec" else 1)  # at one chunk for each thread
        tiles = grid(current, BLOCK_N=(2, 4, 8), num_warps=(1, 2, 4, 8, 16), TENSOR=(0, 1))
        return [t for t in tiles if warps / 2 <= t["num_warps"] < 2 * warps]
    halves, height = 1 + (name != "matmul"), int(case[-1])
    if height <= 32 and halves == 1 and case[0].count("x") == 1:
        return list(grid(current, BLOCK_N=(64,), BLOCK_K=(256,), SPLITS=(1, 2, 4, 8)))
    sizes = [(64, 4), (128, 4), (128, 8)] if height <= 64 else [(128, 4), (128, 8), (256, 8)]
    depths = (128, 256) if height <= 32 else (64, 128)
    widths = (current | {"BLOCK_N": width // halves, "num_warps": warps} for width, warps in sizes)
    return [t for width in widths for t in grid(width, BLOCK_K=depths, num_stages=(4,))]


def matmul_candidates(current: Tiles, shape: list[int], height: int, size: int, is_gated: bool) -> Iterator[Tiles]:
    matrices, steps = 1 + is_gated, -(-shape[-1] // current["BLOCK_K"])
    if height <= 32 and len(shape) == 2 and not is_gated:
        splits = tuple(n for n in (1, 2, 4, 8) if steps % n == 0 and shape[0] * n <= 1 << 15)
        tiles = grid(current, BLOCK_N=(64, 128), num_stages=(3, 5), SPLITS=splits)
    elif height <= 32:
        depths = (current["BLOCK_K"],) if size == 1 else (128, 256)
        tiles = grid(current, BLOCK_N=(32, 64, 128), BLOCK_K=depths, num_stages=(3, 4, 6))
    else:
        warps, persistent = (4,) if height == 64 else (4, 8), (0, 1, 2)
        tiles = grid(current, BLOCK_N=(64, 128, 256), num_warps=warps, num_stages=(3, 4), programs_each=persistent)
    for t in tiles:
        shared = t["num_stages"] * (height + matrices * t["BLOCK_N"]) * t["BLOCK_K"] * size
        registers = height * t["BLOCK_N"] * (matrices + (size == 1)) / (32 * t["num_warps"])
        fits = shared * max(t["programs_each"], 1) <= 227 << 10 and registers <= 192
        if fits and (height <= 32 or registers >= 64) and (size == 2 or t["BLOCK_N"] <= 128):
            yield t


def cases_of(runner: Runner, work: Work) -> dict[str, Tiles]:
    """Call it inside `compiling`: it runs nothing, and compiles the step with the table as it stands."""
    table = tile_table(runner.kv.platform)
    table.asked.clear()
    runner.run_eagerly(runner.model.one_of_each(), work, size_of(work), fixed_shape=True)
    return dict(table.asked)


@contextlib.contextmanager
def trying(runner: Runner, case: str, tiles: Tiles) -> Iterator[None]:
    tuned = tile_table(runner.kv.platform).tuned
    before, tuned[case] = tuned.get(case), tiles
    yield
    del tuned[case]
    tuned.update({case: before} if before else {})


def microseconds(runner: Runner, work: Work) -> float:
    """For a layer, on average."""
    size, embedding = size_of(work), runner.model.embedding
    arrays = runner.lay_out(work, size)
    try:
        runner.run_eagerly(runner.model.one_of_each(), work, size, fixed_shape=True)
    except OutOfResources:
        return math.inf
    graphs = Graphs([size], embedding.new_empty(size.tokens, embedding.shape[1]))
    graphs.capture(size, arrays, functools.partial(runner.run_model, runner.model))
    marks = []
    for _ in range(max(4, int(30 / size.tokens**0.4))):
        graphs.graphs[size].graph.replay()
        marks.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
    torch.cuda.synchronize()
    del graphs
    torch.cuda.empty_cache()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks)) * 1000 / LAYERS


def tune(runner: Runner, work: Work, done: set[str]) -> None:
    """One case at a time. Each choice is tried with the other cases tuned for it, so it comes first and recurses."""
    while True:
        with compiling():
            cases = {case: tiles for case, tiles in cases_of(runner, work).items() if case not in done}
        if not cases:
            return
        case = min(cases, key=lambda case: not case.startswith(CHOICES))
        done.add(case)
        options = [*{json.dumps(t, sort_keys=True): t for t in [cases[case], *candidates(case, cases[case])]}.values()]
        with compiling() as binaries:
            for tiles in options:
                with trying(runner, case, tiles):
                    cases_of(runner, work)
        load_kernels([b for b in binaries if b.metadata.shared <= runner.kv.platform.shared_memory])
        times = []
        for tiles in options:
            with trying(runner, case, tiles):
                if case.startswith(CHOICES):
                    tune(runner, work, done)
                times.append(microseconds(runner, work))
        ranked = sorted(zip(times, options, strict=True), key=lambda pair: pair[0])
        tile_table(runner.kv.platform).tuned[case] = ranked[0][1]
        print(f"{case} ({times[0]:.1f} us):", *(f"{t:.1f} {list(o.values())}" for t, o in ranked), sep="  ", flush=True)


@torch.inference_mode()
def main(model: str, *steps: str) -> None:
    platform = platform_of(torch.device("cuda", 0))
    done = set(tile_table(platform).tuned)
    runner, path = build_runner(model, platform, LAYERS), table_path(platform)
    path.parent.mkdir(exist_ok=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in steps or ORDER:
            torch.cuda.synchronize()
            tune(runner, prepare(runner, step), done)
            lines = (
                f"  {json.dumps(case)}: {json.dumps(tiles)}"
                for case, tiles in sorted(tile_table(platform).tuned.items())
            )
            path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
