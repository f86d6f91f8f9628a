import dataclasses

import numpy as np
import pytest
import torch

from moeray.kernels.attention import attend, attend_reference
from moeray.kernels.attention_plan import SHORT_KEYS, AttentionPlan, Geometry, PlanSize, enumerate_runs, plan_attention
from moeray.kernels.kv_quantize import KV_DTYPES, narrow_reference, widen_reference
from moeray.kernels.platform import Platform, platform_of
from moeray.kernels.tiles import TileTable, table_path, tile_table
from tests.devices import DEVICE, HALF, assert_close, needs_gpu

# (new tokens, length with them) for each sequence
STEPS = {
    "prompt": [(70, 70)],
    "one_long_decode": [(1, 700)],
    "decodes": [(1, 1), (1, 64), (1, 65), (1, 500)],
    "mixed": [(1, 130), (37, 200), (2, 65), (1, 3), (20, 20)],
}


def check(sequences, geometry, spare, gated=False, is_long=True):
    counts, lengths = np.array(sequences).T
    rows, pages_each = np.arange(len(counts))[::-1], -(-lengths.max() // geometry.page_size)
    singles, tokens = int((counts == 1).sum()), int(counts.sum())
    size = PlanSize(tokens + spare, singles + spare, len(counts) - singles + spare, is_long)
    arrays = plan_attention(rows, counts, lengths, size, geometry, platform_of(DEVICE))
    plan = AttentionPlan(*map(torch.tensor, arrays), is_long, geometry.beside)
    owner, index = enumerate_runs(counts)
    token_rows = torch.tensor([*rows[owner], *[0] * spare])
    positions = torch.tensor([*((lengths - counts)[owner] + index), *[-1] * spare])

    heads, kv_heads, width, page_size, dtype, narrow, _ = geometry
    cache = torch.randn(len(rows) * pages_each, 2, kv_heads, page_size, width, dtype=dtype)
    page_table = torch.randperm(len(cache), dtype=torch.int32).view(len(rows), -1)
    scales, exact = None, cache.float()
    if narrow:  # values so small that their scales times a weight would underflow
        cache[:, 1] *= 1e-3 * torch.rand(len(cache), kv_heads, page_size, 1)
        cache, scales = narrow_reference(cache, narrow)
        exact = widen_reference(cache, scales, torch.float32)
    if narrow and (end := lengths[0] % page_size):  # as where nothing was ever written
        scales[page_table[rows[0], lengths[0] // page_size], :, :, end:] = 0
    queries = torch.randn(size.tokens, heads + 2 * kv_heads, (1 + gated) * width, dtype=dtype)[:, :heads]
    arguments = page_table, token_rows, positions, plan, 2 * width**-0.5
    actual, expected = attend(queries, cache, *arguments, scales), attend_reference(queries.float(), exact, *arguments)
    for sequence, expected_sequence in zip(
        actual[:tokens].split([*counts]), expected[:tokens].split([*counts]), strict=True
    ):
        assert_close(sequence, expected_sequence)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(("shape", "spare"), [((16, 2, 128, 64), 0), ((3, 1, 80, 16), 3)])
def test_attention_matches_its_reference(dtype, step, shape, spare):
    check(STEPS[step], Geometry(*shape, dtype), spare)


@pytest.mark.parametrize(("length", "beside"), [(1, "bfloat16"), (SHORT_KEYS, "bfloat16"), (65, "int4")])
def test_a_short_step_is_right_with_the_tiles_tuned_for_it(length, beside, monkeypatch):
    tuned = TileTable(table_path(Platform(DEVICE, "NVIDIA H100 80GB HBM3", True))).tuned
    in_float16 = {case.replace("64 bfloat16", "64 float16"): tiles for case, tiles in tuned.items()}
    table = tile_table(platform_of(DEVICE))
    monkeypatch.setattr(table, "tuned", tuned | in_float16)
    monkeypatch.setattr(table, "asked", {})
    geometry = Geometry(32, 4, 128, 64, HALF, beside=beside)
    check([(1, length)], geometry, spare=0, is_long=False)
    [case] = (case for case in table.asked if case.endswith("short"))  # the plan's and the kernel's
    assert case in table.tuned


def test_a_gate_multiplies_the_output_of_wide_heads(dtype):
    check(STEPS["mixed"], Geometry(6, 1, 256, 64, dtype), spare=1, gated=True)


@pytest.mark.parametrize("narrow", KV_DTYPES)
def test_attention_reads_an_8_bit_cache(dtype, narrow):
    check(STEPS["mixed"], Geometry(4, 2, 64, 64, dtype, KV_DTYPES[narrow]), spare=1)


@needs_gpu
@pytest.mark.parametrize("narrow", [None, *KV_DTYPES])
@pytest.mark.parametrize("sequences", [[(1, 32768)], [(2048, 5000), (1, 900)], [(1, 100 + 7 * i) for i in range(200)]])
@pytest.mark.parametrize("shape", [(32, 4, 128, 64), (9, 3, 64, 128), (16, 2, 256, 64), (24, 4, 256, 64)])
def test_tuned_tiles_match_the_reference_at_real_shapes(sequences, shape, narrow):
    check(sequences, Geometry(*shape, HALF, KV_DTYPES.get(narrow)), spare=2, gated=shape[0] != 32)


@needs_gpu
@pytest.mark.parametrize(("shape", "narrow"), [((32, 4, 128), "fp8"), ((16, 2, 256), "int8"), ((16, 2, 256), None)])
def test_deterministic_tiles_match_the_reference(shape, narrow):
    with dataclasses.replace(platform_of(DEVICE), deterministic=True).active():
        check(STEPS["mixed"], Geometry(*shape, 64, HALF, KV_DTYPES.get(narrow)), spare=2, gated=True)
