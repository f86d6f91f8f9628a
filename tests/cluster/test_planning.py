import json
import os
import shlex

import pytest
import torch
import transformers
import typer.main
from typer.testing import CliRunner

from moeray.cluster.planning.automatic import local_gpu
from moeray.cluster.planning.gpus import read_gpus
from moeray.config import EngineConfig
from moeray.errors import StartupError
from moeray.serving.cli import app
from moeray.workers.footprint import footprint_of

# Mixtral-8x7B's shapes are the config class's defaults: 87 GiB in 16 bits.
MIXTRAL = transformers.MixtralConfig(dtype="bfloat16", max_position_embeddings=32_768)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a model; with $odd name")
    MIXTRAL.save_pretrained(folder)
    return str(folder)


def plan(*words):
    return CliRunner().invoke(app, ["plan", *words], catch_exceptions=False).stdout


def sizes(layout):
    return tuple(layout[f"{kind}_parallel_size"] for kind in ("tensor", "data", "pipeline"))


def test_the_weights_are_those_that_transformers_counts(model):
    with torch.device("meta"):
        expected = 2 * transformers.AutoModelForCausalLM.from_config(MIXTRAL).num_parameters()
    [layout] = json.loads(plan(model, "--gpus", "H200", "--json"))
    assert layout["weight_bytes"] == expected and layout["sent_bytes"] == 0
    token_bytes = 32 * 2 * 8 * 128 * 2
    assert 0.9 < layout["kv_tokens"] * token_bytes / (0.92 * 139.8 * 2**30 - expected) < 1


def test_one_expert_left_in_16_bits_keeps_its_layer_s_stack_in_16_bits(model):
    def weight_bytes(*ignored):
        scheme = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ignored}
        overrides = json.dumps({"quantization_config": scheme})
        return json.loads(plan(model, "--gpus", "H200", "--hf-overrides", overrides, "--json"))[0]["weight_bytes"]

    experts = "model.layers.3.block_sparse_moe.experts"
    assert weight_bytes(f"{experts}.5") == weight_bytes(experts) > weight_bytes()


def test_a_dense_model_in_fp8_goes_at_the_pace_of_most_of_its_weights(tmp_path):
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    rounded = (EngineConfig(model=str(tmp_path), quantization=kind) for kind in ("fp8", "int8"))
    assert [footprint_of(config, 0, 90).code for config in rounded] == [None, "int8"]


def test_the_first_layout_takes_the_fewest_gpus_and_every_command_is_one_that_serve_takes(model):
    flags = ["--gpus", "8xH100", "--gpus-per-node", "4", "--no-enable-prefix-caching", "--hf-overrides", '{"a": "b c"}']
    first, *others = json.loads(plan(model, *flags, "--json"))
    assert sizes(first) == (2, 1, 1) and "--num-engines 4" in first["command"]
    assert {(4, 1, 2), (1, 8, 1)} <= set(map(sizes, others))
    serve = typer.main.get_command(app).commands["serve"]
    for layout in first, *others:
        given = serve.make_context("serve", shlex.split(layout["command"])[2:]).params
        assert sizes(given) == sizes(layout) and sizes(layout)[0] <= 4
        assert (given["model"], given["hf_overrides"], given["enable_prefix_caching"]) == (model, {"a": "b c"}, False)


def test_a_drafter_leaves_out_the_layouts_with_stages(model):
    def stages(*flags):
        return {sizes(layout)[2] for layout in json.loads(plan(model, "--gpus", "2xH100", "--json", *flags))}

    assert (stages(), stages("--speculative-config", '{"method": "ngram"}')) == ({1, 2}, {1})


def test_engines_are_only_as_many_as_the_nodes_hold_whole(model):
    flags = ["--gpus", "12xH100", "--gpus-per-node", "6", "-tp", "4", "--num-gpu-blocks-override", "10", "--json"]
    [layout] = json.loads(plan(model, *flags))
    assert "--num-engines 2 " in layout["command"] and layout["kv_tokens"] == 640


def test_a_tensor_parallel_step_sends_two_ring_all_reduces_a_layer(model):
    [layout] = json.loads(plan(model, "--gpus", "4xH100", "-tp", "4", "--json"))
    assert layout["sent_bytes"] == 32 * 2 * (2 * 3 / 4) * 32 * 4096 * 2


def test_a_size_that_heads_do_not_divide_over_gets_stages_and_an_unknown_gpu_no_speed(model):
    text = plan(model, "--gpus", "3x48GiB", "--gpu-memory-utilization", "0.8")
    assert "--pipeline-parallel-size 3" in text and " ?" in text and "estimates" in text


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["2xL4"], "does not fit 2 x L4"),
        (["8xH1000"], "H200"),
        (["0xH100"], "8xH100"),
        (["H100", "-tp", "2"], "2 ranks"),
        (["16xH100", "-tp", "16"], "groups of 16 do not fit nodes of 8"),
        (["2xH100", "--gpus-per-rank", "0.5"], "whole GPU"),
        (["512xH100", "-dp", "512"], "28 expert channels .* --enable-expert-parallel"),
    ],
)
def test_what_cannot_work_is_refused_with_the_cause(model, words, cause):
    with pytest.raises(StartupError, match=cause):
        plan(model, "--gpus", *words)


def test_gpus_are_named_as_people_write_them():
    assert read_gpus("4 x a100-80gb") == read_gpus("4xA100") != read_gpus("4xA100-40GB")


def test_the_driver_tells_which_gpu_a_node_has(tmp_path, monkeypatch):
    lines = "NVIDIA H100 80GB HBM3, 81559, 480, 9.0\nNVIDIA A100-SXM4-40GB, 40960, [N/A], 8.0"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{lines}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert local_gpu()[1:3] == (40, 80)


@pytest.mark.parametrize("script", [None, "exit 9", "echo 'NVIDIA H100, [Insufficient Permissions], [N/A], 9.0'"])
def test_a_driver_that_does_not_tell_is_named_with_the_way_out(tmp_path, monkeypatch, script):
    if script:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}")
        (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(StartupError, match=r"nvidia-smi.*--tensor-parallel-size"):
        local_gpu()


def test_a_context_that_is_asked_for_takes_memory_from_state_slots():
    sizes = {"room": 1000, "state_bytes": 10, "page_bytes": 16, "page_size": 16}
    slots = [EngineConfig(model="m", max_model_len=length).state_slots(**sizes) for length in (None, 790, 2000)]
    assert slots == [60, 20, 1]
