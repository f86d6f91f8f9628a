"""The tuned path at real layer shapes. Run with -s to see the errors."""

import pytest
import torch
import transformers
import triton

from moeray.config import EngineConfig
from moeray.messages import Admission, PageGrant, Sampling, Step
from tests.devices import needs_gpu
from tests.tiny_models import save_fp8_twin
from tests.workers.steps import logits_by_steps, logits_by_transformers, random_sequences, start

pytestmark = needs_gpu

QWEN3_30B_LAYERS = {
    "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128,
    "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True, "num_hidden_layers": 2,
    "vocab_size": 4096, "max_position_embeddings": 4096,
}  # fmt: skip
SCHEDULES = {
    "prefill": [(400,) * 8],
    "mixed": [(200, 0, 9), (100, 30, 1), (1, 100, 1)],
    "decode_32": [(2,) * 32] + [(1,) * 32] * 8,
    "decode_1": [(1,)] * 100,
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    torch.manual_seed(0)
    plain = tmp_path_factory.mktemp("plain")
    with torch.device("cuda"):
        config = transformers.Qwen3MoeConfig(**QWEN3_30B_LAYERS)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(plain)
    return {"bf16": plain, "fp8": save_fp8_twin(plain, tmp_path_factory.mktemp("fp8"))}


@pytest.fixture(scope="module", params=["bf16", "fp8"])
def kind_and_runner(request, folders):
    return request.param, start(EngineConfig(model=str(folders[request.param]), num_gpu_blocks_override=1024))


def typical_error(actual, expected):
    """The median over positions: in any precision, a few tokens take another expert and differ by far more."""
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median().item()


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_real_shapes_are_as_close_to_float32_as_transformers_is(folders, kind_and_runner, schedule):
    """With FP8, steps of several tokens round activations to 3 bits: 2.6% at each of a layer's four products."""
    kind, runner = kind_and_runner
    sequences = random_sequences(SCHEDULES[schedule], 4096)
    exact, rounded = (
        logits_by_transformers(folders["bf16"], sequences, t, "cuda") for t in (torch.float32, torch.bfloat16)
    )
    ours, theirs = (
        typical_error(logits_by_steps(runner, sequences, SCHEDULES[schedule]), exact),
        typical_error(rounded, exact),
    )
    print(f"\n{kind} {schedule}: ours {ours:.4f}, transformers' bf16 {theirs:.4f}")
    assert ours <= (0.12 if kind == "fp8" and schedule != "decode_1" else theirs)


def test_no_step_waits_for_the_gpu_or_compiles(kind_and_runner, monkeypatch):
    runner, compiled = kind_and_runner[1], []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **details: compiled.append(details["repr"])
    )
    sampling = Sampling(max_tokens=9, temperature=1, top_p=0.9, frequency_penalty=1, logit_bias={3: 1}, logprobs=2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for sequences, prompt in (1, 1), (1, 3), (3, 17), (7, 100), (40, 2), (200, 13), (256, 32), (2, 2100):
            rows = list(range(sequences))
            admissions = [Admission(row, list(range(prompt)), prompt, 0, sampling) for row in rows]
            runner.launch(Step(rows, [prompt] * sequences, admissions, [PageGrant(row, 0, [row]) for row in rows]))
            last = runner.launch(Step(rows, [1] * sequences))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(last.result().tokens) == 2
    assert compiled == []
