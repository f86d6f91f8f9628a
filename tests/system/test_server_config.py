"""The Serve config, and the port, without Ray."""

import json
import re
import socket
import threading
from pathlib import Path

import pytest
import yaml

from moeray.errors import StartupError
from moeray.serving.listening import listen, reserve, reserve_when_free
from moeray.serving.server_config import read_args, read_file

[EXAMPLE] = re.findall(r"```yaml\n(.*?)```", (Path(__file__).parents[2] / "docs/scaling.md").read_text(), re.DOTALL)


def test_the_documented_file_is_one_for_serve_and_builds(tmp_path, monkeypatch):
    from ray import serve
    from ray.serve.schema import ServeDeploySchema

    from moeray import build_app

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    [application] = ServeDeploySchema(**yaml.safe_load(EXAMPLE)).applications
    assert isinstance(build_app(application.args), serve.Application)
    (path := tmp_path / "saved-on-windows.yaml").write_bytes(("\ufeff\n" + EXAMPLE).replace("\n", "\r\n").encode())
    config = read_args(read_file(path).args)
    assert (config.host, config.port, [model.name for model in config.models]) == ("0.0.0.0", 8000, ["qwen", "granite"])


def test_a_model_overrides_the_defaults_and_flags_override_both():
    args = {"num_engines": 2, "block_size": 16, "models": [{"model": "a"}, {"model": "b", "max_engines": 3}]}
    assert [(each.scaling.least, each.scaling.most) for each in read_args(args).models] == [(2, 2), (1, 3)]
    config = read_args(args, {"num_engines": 4, "num_routers": 2, "api_key": "secret"})
    assert config.num_routers == 2
    assert {(m.scaling.most, m.engine.block_size, m.settings.api_key) for m in config.models} == {(4, 16, "secret")}


@pytest.mark.parametrize(
    ("top", "model", "words"),
    [
        ({"models": []}, {}, "needs a list of models"),
        ({"models": ["m"]}, {}, "needs a list of models"),
        ({"models": [{"dtype": "auto"}]}, {}, "missing required field `model` (in models[0])"),
        ({"models": [{"model": "m"}] * 2}, {}, "two models are named m"),
        ({"num_router": 2}, {}, "did you mean num_routers?"),
        ({"num_routers": 0}, {}, ">= 1 - at `num_routers`"),
        ({"api_key": "secret"}, {}, "set MOERAY_API_KEY"),
        ({}, {"tensor-parallel-size": 2}, "did you mean tensor_parallel_size?"),
        ({}, {"max_num_seqs": "many"}, "got `str` - at `max_num_seqs`"),
        ({}, {"gpu_memory_utilization": 92}, "gpu_memory_utilization in models[0]: 92.0 is too large"),
        ({}, {"max_body_bytes": 1}, "holds for every model"),
        ({}, {"num_engines": 2, "max_engines": 3}, "but not both"),
        ({}, {"min_engines": 3, "max_engines": 2}, "is below --min-engines"),
        ({}, {"enable_eplb": True}, "add --enable-expert-parallel"),
    ],
)
def test_bad_args_are_refused_by_name(top, model, words):
    with pytest.raises(StartupError, match=re.escape(words)):
        read_args({"models": [{"model": "m", **model}], **top})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "cannot read --config"),
        ("applications: [", "is not a Ray Serve config"),
        ("models: []", "is not a Ray Serve config"),
        (json.dumps({"applications": [{"import_path": "other:app"}]}), "import_path: moeray:build_app"),
    ],
)
def test_bad_files_are_refused(tmp_path, text, words):
    if text is not None:
        (tmp_path / "file").write_text(text)
    with pytest.raises(StartupError, match=words):
        read_file(tmp_path / "file")


def test_a_reserved_port_is_for_its_routers_alone():
    with reserve("127.0.0.1", 0) as holder:
        address = holder.getsockname()
        for take in (reserve, listen):
            with pytest.raises(StartupError, match="is in use"):
                take(*address)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        with listen(*address, shared=True) as router, socket.create_connection(address):
            router.accept()[0].close()
            listen(*address, shared=True).close()
    reserve(*address).close()  # at once, though a connection has just ended there


def test_a_port_is_awaited_while_its_holder_leaves():
    holder = reserve("127.0.0.1", 0)
    address = holder.getsockname()
    with pytest.raises(StartupError, match="is in use"):
        reserve_when_free(*address, seconds=0)
    threading.Timer(0.05, holder.close).start()
    reserve_when_free(*address, seconds=30).close()
