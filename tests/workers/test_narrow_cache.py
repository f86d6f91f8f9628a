"""`--kv-cache-dtype`, in whole models."""

import pytest
import torch

from moeray.errors import StartupError
from moeray.workers.footprint import footprint_of
from moeray.workers.hardware import choose_platform
from tests.devices import relative_error
from tests.workers.steps import logits_by_steps, logits_by_transformers, start
from tests.workers.test_parity import SCHEDULE, SEQUENCES, config_for


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("qwen3")


@pytest.mark.parametrize(("kind", "error"), [("fp8", 0.06), ("int8", 0.015)])
def test_logits_stay_near_those_of_transformers(folder, kind, error):
    logits = logits_by_steps(start(config_for(folder, kv_cache_dtype=kind)), SEQUENCES, SCHEDULE)
    assert error / 20 < relative_error(logits, logits_by_transformers(folder, SEQUENCES)) < error


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_deterministic_logits_do_not_depend_on_the_steps(folder, dtype):
    config = config_for(folder, kv_cache_dtype="fp8", deterministic=True, dtype=dtype, max_num_batched_tokens=128)
    with choose_platform(config).active():  # as in a worker, graphs are captured under it too
        whole = logits_by_steps(start(config), SEQUENCES, [tuple(map(len, SEQUENCES))])
        assert torch.equal(logits_by_steps(start(config), SEQUENCES, SCHEDULE), whole)


def test_a_token_takes_little_over_half_the_bytes(folder):
    sizes = [
        footprint_of(config_for(folder, dtype="bfloat16", kv_cache_dtype=kind, hf_overrides={"head_dim": 128}), 0, 90)
        for kind in ("auto", "fp8", "int8")
    ]
    assert sizes[0].token_bytes / 1.96 > sizes[1].token_bytes == sizes[2].token_bytes


def test_fp8_is_refused_on_a_gpu_that_lacks_it(folder):
    with pytest.raises(StartupError, match="use --kv-cache-dtype int8"):
        footprint_of(config_for(folder, kv_cache_dtype="fp8"), 0, 80)
