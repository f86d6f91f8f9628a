"""What DeepSeek-V2, V3 and V3.2 need beyond `test_parity.py`. Prompts are longer than the indexer's top-k."""

import functools
import json
import random
from unittest import mock

import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from moeray.errors import StartupError
from moeray.messages import Admission, PageGrant, Sampling, Step, Submit
from moeray.workers.collectives import rendezvous
from moeray.workers.drafting.ngram import Ngram
from moeray.workers.hardware import choose_platform
from moeray.workers.layers.latent_attention import LatentAttention
from tests.cluster.scheduling import force_lengths
from tests.devices import DEVICE, ON_GPU, relative_error, use_triton
from tests.tiny_models import save_fp8_twin, save_tiny
from tests.workers import drafting
from tests.workers.ranks import KEPT, Engine, logprobs_of, tokens_of
from tests.workers.steps import logits_by_steps, logits_by_transformers, start
from tests.workers.test_drafters import PROMPT, rounds_of
from tests.workers.test_layouts import layout
from tests.workers.test_parity import SCHEDULE, SEQUENCES, config_for

V2, V3, V32 = FAMILIES = "deepseek_v2", "deepseek_v3", "deepseek_v32"
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
_draw = random.Random(0)
PREFIX = _draw.choices(range(3, 259), k=35)
PROMPTS = [PREFIX + _draw.choices(range(3, 259), k=26), [5, 6, 7], *(PREFIX + [7 + n] * (9 + n) for n in range(4))]
SUBMITS = [
    Submit(id=id, prompt=prompt, sampling=Sampling(max_tokens=24, logprobs=0)) for id, prompt in enumerate(PROMPTS)
]


def own_logits(folder, **fields):
    return logits_by_steps(start(config_for(folder, **fields)), SEQUENCES, SCHEDULE)


def logprobs_by_transformers(folder, prompts, outputs):
    sequences = [prompt + output for prompt, output in zip(prompts, outputs, strict=True)]
    logits = logits_by_transformers(folder, sequences).split([*map(len, sequences)])
    return torch.cat([
        own[-len(output) - 1 : -1].log_softmax(-1)[range(len(output)), output]
        for own, output in zip(logits, outputs, strict=True)
    ])  # fmt: skip


SHARING = {"enable_context_parallel": True, "enforce_eager": True}


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        (V3, layout(dp=2, whole=True, **SHARING)),
        *(slow(family, layout()) for family in FAMILIES),
        *(slow(family, layout(dp=2, tp=2, whole=True)) for family in FAMILIES),
        *(slow(family, layout(dp=4, whole=True, **SHARING)) for family in FAMILIES),
        slow(V3, layout(dp=2, tp=2, **SHARING)),
        slow(V2, layout(pp=2, dp=2, whole=True, **SHARING)),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(str(int(own)) for own in value.values()),
)
def test_chunks_prefix_hits_and_preemption_match_transformers(pool, tiny, family, fields):
    small = {"max_num_batched_tokens": 24, "num_gpu_blocks_override": 6, "max_num_seqs": 3}
    config = config_for(tiny(family), **small, **fields)
    with Engine(pool, replace(config, gpus_per_rank=1 / config.ranks)) as engine:
        updates = engine.run(SUBMITS[:1]) + engine.run(SUBMITS[1:])
    admissions = [admission for steps in engine.steps for step in steps for admission in step.admissions]
    assert any(admission.computed >= 32 for admission in admissions)
    assert len(admissions) > len(SUBMITS)
    expected = logprobs_by_transformers(tiny(family), PROMPTS, tokens_of(updates))
    torch.testing.assert_close(logprobs_of(updates), expected, atol=3e-4, rtol=0)


def _tokens_attended(pipe, rank, address, config):
    """Group 1 has a prompt of 60 tokens, and each of the others one of 2."""
    KEPT.append(group := rendezvous.join(config, rank, address, "127.0.0.1", choose_platform(config)))
    runner, count = start(config, group), 60 if rank == 1 else 2
    admission = Admission(0, PROMPTS[0][:count], count, 0, Sampling(max_tokens=1))
    with mock.patch.object(LatentAttention, "attend", autospec=True, side_effect=LatentAttention.attend) as attend:
        runner.launch(Step([0], [count], [admission], [PageGrant(0, 0, [3, 2, 1, 0])], padded=(60, 0, 1))).result()
    return [call.args[2].positions.tolist() for call in attend.call_args_list]


def test_each_group_attends_to_its_slice_of_a_long_prompt(pool, tiny):
    config = config_for(tiny(V3), **layout(dp=3, whole=True, **SHARING), gpus_per_rank=1 / 3)
    pool.start(_tokens_attended, 3, config)
    first, second, third = ([*range(start, start + 20)] for start in (0, 20, 40))
    assert pool.gather(3) == [[first, [0, 1]] * 2, [second] * 2, [third, [0, 1]] * 2]


@pytest.mark.skipif(ON_GPU, reason="activations are in FP8 too")
@pytest.mark.parametrize("family", [slow(V2), V32])
def test_block_fp8_matches_transformers(family, tmp_path):
    fp8 = save_fp8_twin(plain := save_tiny(family, tmp_path / "plain"), tmp_path / "fp8")
    torch.testing.assert_close(own_logits(fp8), logits_by_transformers(plain, SEQUENCES), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "stored", "limit"), [(V3, "int8", 0.03), slow(V3, "fp8", 0.1), slow(V32, "int8", 0.1)]
)
def test_an_8_bit_cache_changes_logits_a_little(tiny, family, stored, limit):
    exact, rounded = (own_logits(tiny(family), kv_cache_dtype=dtype) for dtype in ("auto", stored))
    assert 0 < ((rounded - exact).norm(dim=1) / exact.norm(dim=1)).median() < limit


@pytest.mark.skipif(ON_GPU, reason="test_invariance.py is for GPUs")
@pytest.mark.parametrize("family", [slow(V2), slow(V32)])
def test_deterministic_logits_do_not_depend_on_the_chunks(tiny, family):
    config, outcomes = config_for(tiny(family), deterministic=True), []
    for schedule in SCHEDULE, [(3, 10, 4), (64, 0, 0), (3, 0, 0)]:
        runner = start(config)
        with runner.kv.platform.active():
            outcomes.append(logits_by_steps(runner, SEQUENCES, schedule))
    assert torch.equal(*outcomes)


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="the other tests run the kernels")
@pytest.mark.parametrize("family", [V2, V32])
def test_a_whole_model_on_interpreted_kernels_matches_transformers(tiny, family, monkeypatch):
    expected = logits_by_transformers(tiny(family), SEQUENCES)
    use_triton(monkeypatch)
    assert relative_error(own_logits(tiny(family), max_model_len=128), expected) < 1e-4


def with_mtp_head(family, folder):
    """A checkpoint whose third block is the head's, transformers' model of all three, and the head's other tensors."""
    save_tiny(family, folder, num_hidden_layers=3)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    head = {name: 1 + torch.randn(128) / 5 for name in ("enorm", "hnorm", "shared_head.norm")}
    head |= {"eh_proj": torch.randn(128, 256) / 10, "embed_tokens": torch.ones(1), "shared_head.head": torch.ones(1)}
    stored = load_file(folder / "model.safetensors") | {f"model.layers.2.{n}.weight": own for n, own in head.items()}
    save_file(stored, folder / "with_head")
    (folder / "with_head").replace(folder / "model.safetensors")
    fields = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps({name: own for name, own in fields.items() if "types" not in name}))
    return model, head


@torch.no_grad()
@pytest.mark.parametrize("family", [V3, slow(V32)])
def test_the_mtp_head_matches_transformers_layers(family, tmp_path, monkeypatch):
    whole, head = with_mtp_head(family, tmp_path)
    stack, layers, tokens = whole.model, whole.model.layers, list(PROMPT)
    stack.layers = layers[:2]
    for _ in range(24):
        states = stack(torch.tensor([tokens]), use_cache=False).last_hidden_state[0]
        tokens.append(int(whole.lm_head(states[-1]).argmax()))
    stack.layers, stack.norm.weight.data = layers[2:], head["shared_head.norm"]

    engine = drafting.Engine(drafting.config_for(tmp_path, {"num_speculative_tokens": 3}, enforce_eager=True))
    for anchor, drafts, logits in rounds_of(engine, tokens, monkeypatch):
        hidden, following = states[:anchor], tokens[1 : anchor + 1]
        for draft, own in zip(drafts, logits, strict=True):
            inputs = {"enorm": stack.embed_tokens(torch.tensor(following)), "hnorm": hidden}
            joined = torch.cat([torch.rms_norm(x, [128], head[name], 1e-6) for name, x in inputs.items()], 1)
            last = stack(inputs_embeds=joined[None] @ head["eh_proj"].T, use_cache=False).last_hidden_state[0, -1:]
            torch.testing.assert_close(own, whole.lm_head(last[0]), atol=1e-3, rtol=0)
            hidden, following = torch.cat([hidden, last]), [*following, draft]


@pytest.mark.slow
@pytest.mark.parametrize("family", [V2, V32])
def test_accepted_and_rejected_drafts_change_no_output(tiny, family, monkeypatch):
    submits = [replace(own, prompt=[3 + own.id, *own.prompt]) for own in SUBMITS[:4]]
    plain = drafting.Engine(drafting.config_for(tiny(family))).run(submits)
    monkeypatch.setattr(Ngram, "propose", oracle := drafting.Oracle(DEVICE))
    for submit, output in zip(submits, tokens_of(plain), strict=True):
        oracle.knows(submit.prompt + output, _draw.sample(range(1, 100), 30))
    engine = drafting.Engine(drafting.config_for(tiny(family), {"method": "ngram", "num_speculative_tokens": 3}))
    torch.testing.assert_close(logprobs_of(engine.run(submits)), logprobs_of(plain), atol=3e-4, rtol=0)
    assert {(3, 0), (3, 3)} <= set(engine.rounds)


@pytest.mark.slow
def test_groups_share_a_prompt_while_they_draft(pool, tmp_path):
    with_mtp_head(V3, tmp_path)
    with Engine(
        pool, drafting.config_for(tmp_path, **layout(dp=2, whole=True, **SHARING), gpus_per_rank=0.5)
    ) as engine:
        force_lengths(engine.scheduler, engine.scheduler.groups[0].capacity)
        updates = engine.run([replace(own, prompt=own.prompt[::-1]) for own in SUBMITS])
    assert any(own.drafts and max(own.counts + other.counts) >= 8 for own, other in engine.steps)
    expected = logprobs_by_transformers(tmp_path, [own[::-1] for own in PROMPTS], tokens_of(updates))
    torch.testing.assert_close(logprobs_of(updates), expected, atol=3e-4, rtol=0)


def test_kimi_k2_is_served_as_v3(tiny, tmp_path):
    fields = json.loads((tiny(V3) / "config.json").read_text()) | {"model_type": "kimi_k2"}
    (tmp_path / "config.json").write_text(json.dumps(fields | {"num_nextn_predict_layers": 0}))
    (tmp_path / "model.safetensors").symlink_to(tiny(V3) / "model.safetensors")
    assert torch.equal(own_logits(tmp_path), own_logits(tiny(V3)))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [({"rope_interleave": False}, "rope_interleave"), ({"n_group": 3}, "3 equal groups"),
     ({"topk_method": "other"}, "topk_method 'other'")],
)  # fmt: skip
def test_a_config_that_cannot_work_is_refused_by_name(tiny, overrides, words):
    with pytest.raises(StartupError, match=words):
        start(config_for(tiny(V3), hf_overrides=overrides))


def test_context_parallelism_is_refused_where_it_cannot_work(tiny, monkeypatch):
    with pytest.raises(ValueError, match="add a --data-parallel-size"):
        config_for(tiny(V3), enable_context_parallel=True)
    twins = mock.Mock(rank=0, size=2, all_gather=lambda x: torch.stack([x, x]))
    with pytest.raises(StartupError, match="not with this model"):
        start(config_for(tiny("llama"), **layout(dp=2, **SHARING)), twins)
    use_triton(monkeypatch)
    with pytest.raises(StartupError, match="raise --max-num-batched-tokens"):
        start(config_for(tiny(V3), **layout(dp=2, enable_context_parallel=True)), twins)
