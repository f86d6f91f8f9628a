"""Finding a model on the Hub, with the real client and a stand-in for its server."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from moeray import hub
from moeray.config import EngineConfig
from moeray.errors import StartupError

MODEL, OLD, NEW = "some/model", "a" * 40, "b" * 40
NAMES = ["config.json", "model.safetensors", "original/params.json"]


class Handler(BaseHTTPRequestHandler):
    """Each file holds the hash of its commit."""

    def do_GET(self):
        if self.server.silent:
            return self.server.closing.wait()
        match urlsplit(self.path).path.removeprefix("/api/models").removeprefix(f"/{MODEL}").split("/")[1:]:
            case [] | ["revision", "main"]:
                self.answer(json.dumps({"id": MODEL, "sha": self.server.main}))
            case ["revision", commit] if commit in (OLD, NEW):
                self.answer(json.dumps({"id": MODEL, "sha": commit}))
            case ["revision", _]:
                self.answer("", 404, {"X-Error-Code": "RevisionNotFound"})
            case ["tree", commit]:
                files = [{"type": "file", "path": name, "size": 40, "oid": blob(commit, name)} for name in NAMES]
                self.answer(json.dumps(files))
            case ["resolve", commit, name]:
                self.answer(commit, 200, {"X-Repo-Commit": commit, "ETag": blob(commit, name)})
            case _:
                self.answer("", 404, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def answer(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())


def blob(commit, name):
    return hashlib.sha1(f"{commit}/{name}".encode()).hexdigest()


def as_a_new_process():
    hub._commits.clear()
    hub._download.cache_clear()


@pytest.fixture
def server(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.main, server.silent, server.closing = OLD, False, threading.Event()
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path)}
        settings |= {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.closing.set()
        server.shutdown()
    as_a_new_process()


def fall_silent(server, monkeypatch):
    server.silent = True
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    as_a_new_process()


def weights(revision=None):
    return (hub.model_folder(MODEL, revision, ["model.safetensors"]) / "model.safetensors").read_text()


def test_only_the_files_that_are_asked_for_are_fetched(server):
    assert [path.name for path in hub.model_folder(MODEL, None).iterdir()] == ["config.json"]


def test_weights_are_of_the_same_commit_as_the_config_though_the_branch_has_moved(server):
    hub.model_folder(MODEL, None)
    server.main = NEW
    assert weights() == OLD


def test_a_pinned_revision_holds_for_later_processes(server, tmp_path):
    pinned = hub.pinned(EngineConfig(model=MODEL, speculative_config={"model": MODEL}))
    server.main = NEW
    as_a_new_process()
    assert (weights(pinned.revision), weights(pinned.speculation.revision), weights()) == (OLD, OLD, NEW)
    for model in str(tmp_path), "no/model":
        assert hub.pinned(config := EngineConfig(model=model, revision="main")) == config


@pytest.mark.timeout(60)
def test_a_silent_hub_is_waited_for_once_though_the_revision_is_pinned_on_the_way(server, monkeypatch):
    weights()
    fall_silent(server, monkeypatch)
    with mock.patch.object(hub, "_ping", wraps=hub._ping) as ping:
        pinned = hub.pinned(EngineConfig(model=MODEL))
        assert weights(pinned.revision) == OLD
        as_a_new_process()
        assert hub.pinned(pinned) == pinned
    assert ping.call_count == 1


def test_an_application_hands_one_commit_to_its_routers_and_engines(server):
    from moeray import build_app

    router = build_app({"models": [{"model": MODEL}]})._bound_deployment
    [config], supervisor = router.init_args, router._deployment_config.deployment_actors[-1]
    assert config.models[0].engine.revision == supervisor.init_args[0]["revision"] == OLD


@pytest.mark.timeout(60)
def test_a_cached_model_loads_while_the_hub_is_silent(server, monkeypatch):
    weights()
    fall_silent(server, monkeypatch)
    assert weights() == weights(OLD) == OLD


@pytest.mark.timeout(60)
def test_what_the_cache_lacks_is_refused_while_the_hub_is_silent_and_fetched_once_it_answers(server, monkeypatch):
    hub.model_folder(MODEL, None)
    fall_silent(server, monkeypatch)
    with pytest.raises(StartupError, match="timed out"):
        weights()
    server.silent = False
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 60)
    assert weights() == OLD


@pytest.mark.timeout(60)
def test_one_slow_answer_does_not_keep_a_process_from_the_hub(server, monkeypatch):
    hub.model_folder(MODEL, None)
    fall_silent(server, monkeypatch)
    hub.model_folder(MODEL, OLD)
    server.silent = False
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 60)
    assert weights(OLD) == OLD


@pytest.mark.parametrize(("model", "revision"), [("no/model", None), (MODEL, "v9")])
def test_an_unknown_name_is_refused(server, model, revision):
    with pytest.raises(StartupError, match=rf"{model} is not a folder.*404.*--revision"):
        hub.model_folder(model, revision)
