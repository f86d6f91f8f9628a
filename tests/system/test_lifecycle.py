"""A server's life through the command line: its start, its router's failure and its end."""

import json
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cases import slow_but
from tests.servers import MOERAY, Server, wait_for
from tests.system.calls import LONG_CONTEXT, complete, endless_stream, health, metric


def scratch_folder(server):
    [keeper] = server.processes("-m moeray.cluster.embedded")
    return Path(keeper.cmdline()[-1])


class TestOneServer:
    """These share four ranks, and run in order: the last ends it."""

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tiny_moe):
        flags = ("--tensor-parallel-size", "4", "--enable-expert-parallel", "--device", "cpu", *LONG_CONTEXT)
        with Server(tiny_moe, *flags) as server:
            yield server

    def test_printed_curl_line_works(self, server):
        line = re.search(r"curl .*", server.output)[0]
        reply = json.loads(subprocess.run(line, shell=True, capture_output=True, check=True).stdout)
        assert reply["choices"][0]["message"]["role"] == "assistant"

    def test_only_the_workers_load_torch(self, server):
        with_torch = {p.pid for p in server.processes() if any("libtorch" in area.path for area in p.memory_maps())}
        assert with_torch == {worker.pid for worker in server.processes("ray::WorkerActor")}
        assert len(with_torch) == 4

    def test_client_that_leaves_frees_its_pages(self, server):
        with endless_stream(server):
            assert metric(server, "vllm:num_requests_running") == 1
        wait_for(lambda: metric(server, "vllm:kv_cache_usage_perc") == 0, seconds=30)

    def test_killed_router_comes_back_to_the_same_workers_and_no_orphaned_sequence(self, server):
        workers, before = server.processes("ray::WorkerActor"), complete(server.url, server.model)["choices"]
        with endless_stream(server):
            [router] = server.processes("ray::ServeReplica")
            router.kill()
            wait_for(lambda: health(server) is None)
        wait_for(lambda: health(server) == 200)
        assert metric(server, "vllm:num_requests_running") == 0
        assert complete(server.url, server.model)["choices"] == before
        assert server.processes("ray::WorkerActor") == workers

    def test_ctrl_c_waits_for_no_stream_and_leaves_nothing(self, server):
        folder = scratch_folder(server)
        with endless_stream(server):
            assert server.stop(signal.SIGINT) == 0
        assert "Draining" not in server.output
        assert server.processes() == []
        assert not folder.exists()


@pytest.mark.parametrize("stage", slow_but(["gcs_server", "ray::WorkerActor"], "gcs_server"))
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM", "SIGKILL"])
def test_signal_while_starting_leaves_nothing(tiny_moe, number, stage):
    server = Server(tiny_moe)
    try:
        wait_for(lambda: server.processes(stage))
        folder = scratch_folder(server)
    finally:
        status = server.stop(number)
    if number == signal.SIGKILL:
        wait_for(lambda: not server.processes())
    else:
        assert status == 0
    assert server.processes() == []
    assert not folder.exists()
    assert "Traceback" not in server.output and "Ready" not in server.output


def test_signal_inside_generated_code_is_a_clean_stop(tmp_path):
    (tmp_path / "interrupted.py").write_text(
        "import runpy, signal\n"
        "from moeray.serving import server_config\n"
        "server_config.read_args = lambda *_: exec('signal.raise_signal(signal.SIGTERM)')\n"
        "runpy.run_module('moeray', run_name='__main__')\n"
    )
    result = subprocess.run([sys.executable, "-m", "interrupted", "serve", "MODEL"], cwd=tmp_path, timeout=300)
    assert result.returncode == 0


def refusal(*arguments):
    result = subprocess.run([*MOERAY, "serve", *map(str, arguments)], capture_output=True, text=True, timeout=300)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    return " ".join(result.stderr.replace("│", "").split())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--tensor-parallel-size", "0"], "give a number above 0"),
        (["--gpu-memory-utilization", "92"], "give at most 1"),
        (["--hf-overrides", "{"], "it is not JSON"),
        (["--dtype", "int3"], "bfloat16"),
        (["--chat-template", "{% broken"], "template"),
        (["--ray-address", "ray://head:10001"], "is not HOST:PORT"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_bad_flag_is_refused_with_the_way_out(tiny_moe, flags, words):
    assert words in refusal(tiny_moe, "--port", "0", *flags)


def test_missing_folder_is_refused(tmp_path):
    assert "is not a folder" in refusal(tmp_path / "nothing", "--port", "0")


def test_port_in_use_is_refused_before_ray_starts(tiny_moe):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        message = refusal(tiny_moe, "--port", holder.getsockname()[1])
    assert "is in use" in message and "Starting Ray" not in message


def test_cluster_that_does_not_answer_is_refused(tiny_moe):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert "no Ray cluster answers" in refusal(tiny_moe, "--port", "0", "--ray-address", address)


def test_more_gpus_than_the_machine_has_are_refused(tiny_moe, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "--device cpu" in refusal(tiny_moe, "--port", "0", "--device", "cuda")


@pytest.mark.slow
def test_refusal_by_a_worker_reaches_the_user_and_leaves_nothing(tiny_moe):
    server = Server(tiny_moe, "--hf-overrides", '{"architectures": ["NoSuchForCausalLM"], "model_type": "no_such"}')
    try:
        assert server.process.wait(timeout=300) == 1
    finally:
        server.stop()
    assert re.search(r"^Error: .*(NoSuch|no_such)", server.output, re.MULTILINE)
    assert "Traceback" not in server.output
    assert server.processes() == []
