"""MTP and DFlash give the logits of plain implementations, which keep no cache and run on transformers' states."""

import json
from contextlib import ExitStack

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.functional import linear, scaled_dot_product_attention, silu

from moeray.messages import Admission, PageGrant, Sampling, Step, Submit
from moeray.workers.drafting.drafter import Picker
from moeray.workers.footprint import footprint_of
from tests.tiny_hybrids import save_hybrid
from tests.tiny_models import VOCAB_SIZE
from tests.workers.drafting import DFLASH, Engine, config_for, save_dflash
from tests.workers.ranks import tokens_of
from tests.workers.sights import PADS, logprobs_by_transformers, prompt_of

PROMPT = torch.randint(VOCAB_SIZE, (29,), generator=torch.Generator().manual_seed(0)).tolist()
WITH_IMAGE, MEDIA = prompt_of(3, (1, 2, 4), len(PROMPT) - 11)
EAGER = {"enforce_eager": True, "max_image_tokens": 64}
ROUNDS = [(3, 1), (3, 3), (0, 0), (1, 0), (3, 0), (3, 2), (0, 0), (0, 0), (1, 1), (3, 0)]  # drafts, and right ones


def rms(x, gain):
    return gain * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Plain:
    """A drafter's `weights`, with the model's streams and angles for a sequence. The last stream is normed."""

    def __init__(self, model, weights, tokens):
        self.model, self.weights, self.tokens, self.states = model, weights, tokens, []
        text = model.model.language_model
        with ExitStack() as hooks:
            for layer in *text.layers, model.lm_head:
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, own: self.states.append(own[0][0])))
            hooks.enter_context(text.rotary_emb.register_forward_hook(lambda *own: setattr(self, "angles", own[-1])))
            logprobs_by_transformers(model, tokens, MEDIA)

    def __getitem__(self, name):
        return self.weights[f"{name}.weight"]

    def embed(self, tokens):
        return self.model.get_input_embeddings()(torch.tensor(tokens))

    def heads(self, x, name, width):
        return linear(x, self[name]).unflatten(1, (-1, width)).transpose(0, 1)

    def feed_forward(self, x, name):
        inner = silu(linear(x, self[f"{name}.gate_proj"])) * linear(x, self[f"{name}.up_proj"])
        return linear(inner, self[f"{name}.down_proj"])


def rotate(x, cos, sin):
    """The first numbers of x [heads, positions from 0, D], by angles [positions, pairs]."""
    cos, sin = cos[: x.shape[1]], sin[: x.shape[1]]
    low, high, rest = x.tensor_split([cos.shape[1], 2 * cos.shape[1]], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)


def mtp_logits(plain, anchor, drafts):
    def n1(x, name):
        return rms(x, 1 + plain[f"mtp.{name}"])

    hidden, following, logits = plain.states[-1][:anchor], plain.states[0][1 : anchor + 1], []
    own, angles = "layers.0.self_attn", [part[0, :, :8] for part in plain.angles]
    for draft in drafts:
        joined = [n1(following, "pre_fc_norm_embedding"), n1(hidden, "pre_fc_norm_hidden")]
        x = linear(torch.cat(joined, 1), plain["mtp.fc"])
        normed = n1(x, "layers.0.input_layernorm")
        queries, gates = plain.heads(normed, f"mtp.{own}.q_proj", 128).chunk(2, -1)
        keys, values = (plain.heads(normed, f"mtp.{own}.{part}_proj", 64) for part in "kv")
        queries, keys = rotate(n1(queries, f"{own}.q_norm"), *angles), rotate(n1(keys, f"{own}.k_norm"), *angles)
        heads = scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True) * gates.sigmoid()
        x = x + linear(heads.transpose(0, 1).flatten(1), plain[f"mtp.{own}.o_proj"])
        x = n1(x + plain.feed_forward(n1(x, "layers.0.post_attention_layernorm"), "mtp.layers.0.mlp"), "norm")
        logits.append(plain.model.lm_head(x[-1]))
        hidden, following = torch.cat([hidden, x[-1:]]), torch.cat([following, plain.embed([draft])])
    return torch.stack(logits)


def dflash_logits(plain, anchor, count, config):
    settings = config["dflash_config"]
    streams = torch.cat([plain.states[layer + 1][:anchor] for layer in settings["target_layer_ids"]], 1)
    context = rms(linear(streams, plain["fc"]), plain["hidden_norm"])
    x = plain.embed([plain.tokens[anchor]] + [settings["mask_token_id"]] * count)
    distance = torch.arange(anchor, anchor + count + 1)[:, None] - torch.arange(anchor + count + 1)
    angles = torch.arange(anchor + count + 1)[:, None] / 1000 ** (torch.arange(16) / 16)
    for index, kind in enumerate(config["layer_types"]):
        own, visible = f"layers.{index}.self_attn", None
        if kind == "sliding_attention":
            visible = (distance.abs() < config["sliding_window"]) & ((distance >= 0) | ("is_causal" in config))
        both = torch.cat([context, rms(x, plain[f"layers.{index}.input_layernorm"])])
        queries, keys, values = (plain.heads(both, f"{own}.{part}_proj", 32) for part in "qkv")
        queries, keys = (
            rotate(rms(y, plain[f"{own}.{part}_norm"]), angles.cos(), angles.sin())
            for y, part in ((queries, "q"), (keys, "k"))
        )
        heads = scaled_dot_product_attention(queries[:, anchor:], keys, values, visible, enable_gqa=True)
        x = x + linear(heads.transpose(0, 1).flatten(1), plain[f"{own}.o_proj"])
        x = x + plain.feed_forward(rms(x, plain[f"layers.{index}.post_attention_layernorm"]), f"layers.{index}.mlp")
    return plain.model.lm_head(rms(x, plain["norm"]))[1:]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Its folder, transformers' model, and a prompt that has an image, with its greedy continuation."""
    folder = save_hybrid(tmp_path_factory.mktemp("dense"), experts=False, vision=PADS, mtp=True)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    submit = Submit(id=0, prompt=WITH_IMAGE, media=MEDIA, sampling=Sampling(max_tokens=24))
    [output] = tokens_of(Engine(config_for(folder, {"method": "none"}, **EAGER)).run([submit]))
    return folder, model, WITH_IMAGE + output


def rounds_of(engine, tokens, monkeypatch, media=()):
    """For each of `ROUNDS` with drafts: the anchor's position, the drafts that it was made to pick, and its logits."""
    seen, rounds, anchor = [], [], len(PROMPT)

    def pick(self, logits, index):
        seen.append(logits.cpu())
        return torch.tensor(drafts, dtype=torch.int32, device=logits.device)[index].view(-1)

    monkeypatch.setattr(Picker, "__call__", pick)
    admission = Admission(1, tokens[:anchor], anchor, 0, Sampling(max_tokens=24), media=list(media))
    launched = [engine.worker.launch(Step([1], [16], [admission], [PageGrant(1, 0, [3, 1, 0, 2])]))]
    launched.append(engine.worker.launch(Step([1], [13])))
    for count, right in ROUNDS:
        drafts = [(tokens[anchor + 1 + index] + (index == right)) % VOCAB_SIZE for index in range(count)]
        launched.append(engine.worker.launch(Step([1], [1 + count], drafts=count, drafted=count > 0)))
        launched[-3].result()
        rounds += [(anchor, drafts, torch.cat(seen))] if count else []
        anchor, seen = anchor + 1 + right, []
    assert launched[-1].result().tokens[1] == tokens[anchor]
    return rounds


@torch.no_grad()
def test_mtp_matches_a_plain_implementation(target, monkeypatch):
    folder, model, tokens = target
    plain = Plain(model, load_file(folder / "model.safetensors"), tokens)
    for anchor, drafts, logits in rounds_of(Engine(config_for(folder, **EAGER)), tokens, monkeypatch, MEDIA):
        torch.testing.assert_close(logits, mtp_logits(plain, anchor, drafts), atol=1e-3, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize("fields", [{}, {"is_causal": False}], ids=["causal", "both_ways"])
def test_dflash_matches_a_plain_implementation(target, tmp_path, monkeypatch, fields):
    (folder, model, tokens), own = target, save_dflash(tmp_path, **fields)
    plain, config = Plain(model, load_file(own / "model.safetensors"), tokens), (own / "config.json").read_text()
    engine = Engine(config_for(folder, {"model": str(own)}, **EAGER))
    for anchor, drafts, logits in rounds_of(engine, tokens, monkeypatch, MEDIA):
        expected = dflash_logits(plain, anchor, len(drafts), json.loads(config))
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_dflash_is_not_taken_to_be_quantised_because_the_model_is(tiny_moe, tmp_path):
    """On four ranks its matrices are too narrow for FP8."""

    def drafter_bytes(**overrides):
        fields = {"tensor_parallel_size": 4, "hf_overrides": overrides}
        configs = [config_for(tiny_moe, own, **fields) for own in ({"model": str(tmp_path)}, None)]
        with_drafter, without = (footprint_of(config, 0, 90).weight_bytes for config in configs)
        return with_drafter - without

    save_dflash(tmp_path, dflash_config=DFLASH["dflash_config"] | {"target_layer_ids": [0, 1]})
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    assert drafter_bytes(quantization_config=fp8) == drafter_bytes() > 0
