"""Quantised checkpoints give the logits of the weights that their own libraries unpack from them."""

import functools
import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
import transformers
from packaging.version import Version
from typer.testing import CliRunner

from moeray.errors import StartupError
from moeray.messages import Sampling, Submit
from moeray.serving.cli import app
from moeray.workers.quantized import export, repacking
from moeray.workers.quantized.schemes import scheme_of
from tests import quantized_models as made
from tests.cases import slow_but
from tests.devices import ON_GPU, relative_error
from tests.tiny_hybrids import save_hybrid
from tests.tiny_models import FAMILIES, save_tiny
from tests.workers.ranks import Engine, logprobs_of
from tests.workers.steps import logits_by_steps, logits_by_transformers, logits_on_ranks, start
from tests.workers.test_balancing import save_skewed
from tests.workers.test_parity import SCHEDULE, SEQUENCES, config_for

MAKERS = {
    "w4a16_asymmetric": functools.partial(made.compressed, "W4A16_ASYM"),
    "fp8_by_channel": functools.partial(made.compressed, "FP8_DYNAMIC"),
    "w8a8": functools.partial(made.compressed, "W8A8"),
    "w4a16": functools.partial(made.compressed, "W4A16", group_size=32),
    "w8a16": functools.partial(made.compressed, "W8A16"),
    "fp8_by_block": functools.partial(made.compressed, "FP8_BLOCK"),
    "fp8_by_tensor": functools.partial(made.compressed, "FP8"),
    "nvfp4": functools.partial(made.compressed, "NVFP4"),
    "mxfp4": functools.partial(made.compressed, "MXFP4A16"),
    "awq": made.awq,
    "gptq": functools.partial(made.gptq, 4, 128, symmetric=True),
    "gptq_asymmetric": functools.partial(made.gptq, 4, 32, symmetric=False),
    "gptq_8_bits_by_channel": functools.partial(made.gptq, 8, -1, symmetric=False),
    "modelopt_nvfp4": made.modelopt,
    "deepseek_mxfp4": made.mxfp4,
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_tiny("qwen3_moe", tmp_path_factory.mktemp("source"), num_hidden_layers=2, num_experts=4)


@pytest.fixture(scope="module")
def twins(source, tmp_path_factory):
    """By format, a packed checkpoint and transformers' logits for its unpacked twin."""

    @functools.cache
    def make(name):
        packed, plain = made.save_twins(source, tmp_path_factory.mktemp(name), MAKERS[name])
        return packed, logits_by_transformers(plain, SEQUENCES)

    return make


def logits_of(folder, **fields):
    return logits_by_steps(start(config_for(folder, **fields)), SEQUENCES, SCHEDULE)


def assert_matches(actual, expected, name, dispatched=False):
    if name.startswith("fp8") and (ON_GPU or dispatched):  # activations are in FP8 too
        assert relative_error(actual, expected) < 0.2
    else:  # compressed-tensors unpacks NVFP4 in bfloat16
        assert relative_error(actual, expected) < (0.05 if name == "nvfp4" else 2e-5)


@pytest.mark.parametrize(
    "name", slow_but(MAKERS, "w4a16_asymmetric", "w8a8", "fp8_by_channel", "fp8_by_block", "nvfp4")
)
def test_a_format_gives_the_logits_of_what_its_library_unpacks(twins, name, monkeypatch):
    monkeypatch.setattr(repacking, "BAND_WEIGHTS", 1)  # several bands in a matrix
    packed, expected = twins(name)
    runner = start(config_for(packed))
    assert runner.model.layers[1][0].gate_up.values.nbytes <= 4 * 256 * 128  # a byte or less for each weight
    assert_matches(logits_by_steps(runner, SEQUENCES, SCHEDULE), expected, name)
    assert 0.01 < logits_of(packed, load_format="dummy").std() < 1


@pytest.mark.parametrize("name", slow_but(MAKERS, "w4a16_asymmetric"))
def test_every_sharding_keeps_the_weights(twins, name, pool):
    packed, expected = twins(name)
    layouts = [{"tensor_parallel_size": 4}, {"tensor_parallel_size": 4, "enable_expert_parallel": True}]
    configs = [config_for(packed, gpus_per_rank=0.25, **layout) for layout in layouts]
    for logits, layout in zip(logits_on_ranks(pool, configs, SEQUENCES, SCHEDULE)[0], layouts, strict=True):
        assert_matches(logits, expected, name, dispatched="enable_expert_parallel" in layout)


def group(**weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "gptq", "bits": 4, "desc_act": True}, "act-order"),
        ({"quant_method": "gptq", "bits": 3}, "gptq in 3 bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq"}, "not valid .*bits"),
        ({"quant_method": "awq", "version": "gemv"}, "awq other than"),
        ({"quant_method": "awq", "group_size": 16}, "groups of 16"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (group(actorder="group"), "act-order"),
        (group(num_bits=2), "int2"),
        (group() | {"transform_config": {"config_groups": {}}}, "transforms"),
        (group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("awq", "not valid"),
    ],
)
def test_a_scheme_that_we_lack_is_refused_by_name(settings, words):
    with pytest.raises(StartupError, match=words):
        scheme_of({"quantization_config": settings}, None)


def test_a_quantised_checkpoint_is_not_rounded_again():
    with pytest.raises(StartupError, match="already quantised"):
        scheme_of({"quantization_config": group()}, "int8")


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_fp8_rounds_attention_to_integers(source, load_format):
    model = start(config_for(source, quantization="fp8", load_format=load_format)).model
    (attention, _), (experts, _), *_ = model.layers
    assert (attention.qkv.kind, attention.out.kind, experts.gate_up.kind) == ("int8", "int8", "torch.float8_e4m3fn")


def convert(source, target, kind):
    arguments = ["convert", str(source), str(target), "--quantization", kind]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.mark.parametrize(
    ("kind", "least", "most"),
    [("int4", 0.1, 0.6), pytest.param("int8", 0.003, 0.1, marks=pytest.mark.slow), ("fp8", 0.02, 0.3)],
)
@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_transformers_loads_what_convert_saves_as_we_round_it(source, tmp_path, monkeypatch, kind, least, most):
    pytest.importorskip("compressed_tensors")
    monkeypatch.setattr(export, "FILE_BYTES", 200_000)
    assert convert(source, tmp_path / "out", kind).exit_code == 0
    # While it loads, transformers can unpack only one format of dense matrices.
    unpacking = transformers.CompressedTensorsConfig(dequantize=kind != "fp8")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", quantization_config=unpacking)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            scheme.input_activations = None  # ours stay in 16 bits on a CPU
    expected = torch.cat([model(torch.tensor([tokens])).logits[0].detach() for tokens in SEQUENCES])
    for actual in logits_of(source, quantization=kind), logits_of(tmp_path / "out"):
        if kind == "fp8" and Version(transformers.__version__) < Version("5.27"):  # it rounds experts to bfloat16
            assert relative_error(actual, expected) < 0.01
        else:
            assert_matches(actual, expected, kind)
    assert least < relative_error(expected, logits_by_transformers(source, SEQUENCES)) < most


def test_stacked_experts_are_converted_too(tmp_path):
    granite = save_tiny("granitemoe", tmp_path / "granite", num_hidden_layers=1)
    assert "stacks of experts" in convert(granite, tmp_path / "out", "int4").stderr
    assert torch.equal(logits_of(tmp_path / "out"), logits_of(granite, quantization="int4"))
    sizes = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["metadata"]
    assert sizes["total_size"] < (granite / "model.safetensors").stat().st_size / 5


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_converted_as_it_is_rounded_while_loading(tmp_path, family):
    source = save_tiny(family, tmp_path / "in")
    assert convert(source, tmp_path / "out", "int8").exit_code == 0
    rounded = logits_of(source, quantization="int8")
    assert (
        relative_error(logits_of(tmp_path / "out"), rounded) < 2e-5 < relative_error(rounded, logits_of(source)) < 0.3
    )


@pytest.mark.slow
@pytest.mark.parametrize("inner", [128, 64])  # the second is too narrow for a group, so the down matrices stay
def test_fused_experts_are_converted_to_a_module_for_each_matrix(tmp_path, inner):
    source = save_hybrid(tmp_path / "in", vision={}, mtp=True, moe_intermediate_size=inner)
    assert convert(source, tmp_path / "out", "int4").exit_code == 0
    assert relative_error(logits_of(tmp_path / "out"), logits_of(source, quantization="int4")) < 2e-5


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="the ranks would each need a GPU")
@pytest.mark.parametrize("name", ["w4a16_asymmetric", "nvfp4", "fp8_by_channel"])
def test_balancing_moves_all_of_a_packed_expert(pool, tmp_path, name):
    packed, _ = made.save_twins(save_skewed(tmp_path / "skewed"), tmp_path, MAKERS[name])
    config = config_for(
        packed, data_parallel_size=2, pipeline_parallel_size=2, enable_expert_parallel=True, enable_eplb=True,
        eplb_config={"num_redundant_experts": 4, "step_interval": 4}, enable_prefix_caching=False,
    )  # fmt: skip
    submits = [Submit(id=0, prompt=SEQUENCES[0][:50], sampling=Sampling(max_tokens=1, logprobs=0, prompt_logprobs=0))]
    with Engine(pool, config) as engine:
        before = engine.run(submits)
        while not engine.scheduler.stats.rebalances:
            engine.run(submits)
        after = engine.run(submits)
    torch.testing.assert_close(logprobs_of(after), logprobs_of(before), atol=1e-4, rtol=0)


def test_codes_of_another_type_are_refused(twins):
    settings = json.loads((twins("fp8_by_channel")[0] / "config.json").read_text())["quantization_config"]
    with pytest.raises(StartupError, match="stored as I8 where F8_E4M3 is due"):
        start(config_for(twins("w8a8")[0], hf_overrides={"quantization_config": settings}))


def test_a_conversion_that_fails_leaves_nothing_and_overwrites_nothing(source, tmp_path, monkeypatch):
    def full_disk(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr(export.shutil, "copyfile", full_disk)
    with pytest.raises(StartupError, match="No space left"):
        convert(source, tmp_path / "out", "int8")
    assert not os.listdir(tmp_path)
    assert "exists" in convert(source, source, "int8").stderr


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_an_interrupted_conversion_leaves_no_checkpoint_and_can_be_run_again(source, tmp_path, number):
    stalled = (
        "import shutil, time; shutil.copyfile = lambda *_: time.sleep(600); from moeray.serving.cli import main; main()"
    )
    command = [sys.executable, "-c", stalled, "convert", source, tmp_path / "out", "--quantization", "int4"]
    with subprocess.Popen(command) as process:
        while not list(tmp_path.glob(".*/*.index.json")):
            assert process.poll() is None
            time.sleep(0.1)
        assert "another run" in convert(source, tmp_path / "out", "int8").stderr
        process.send_signal(number)
    assert os.listdir(tmp_path) == [".out.partial"] * (number == signal.SIGKILL)
    assert convert(source, tmp_path / "out", "int8").exit_code == 0
    assert os.listdir(tmp_path) == ["out"]
