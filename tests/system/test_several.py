"""Several models, engines and routers in one real server."""

import contextlib
import signal

import httpx
import pytest
import yaml

from benchmarks.faults import RANK
from tests.servers import Server, wait_for
from tests.system.calls import LONG_CONTEXT, complete, endless_stream, health, metric, stream

pytestmark = pytest.mark.slow


def test_models_from_a_file_share_an_endpoint(tiny_moe, tmp_path):
    models = [
        {"model": str(tiny_moe), "served_model_name": "real"},
        {"model": str(tiny_moe), "served_model_name": "random", "load_format": "dummy", "max_model_len": 64},
    ]
    application = {"import_path": "moeray:build_app", "args": {"device": "cpu", "models": models}}
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump({"applications": [application]}))
    with Server(f"--config={tmp_path}/serve.yaml", "--max-model-len", 128) as server:
        cards = httpx.get(f"{server.url}/v1/models", trust_env=False).json()["data"]
        assert [(card["id"], card["max_model_len"]) for card in cards] == [("real", 128), ("random", 128)]
        assert complete(server.url, "real")["choices"] != complete(server.url, "random")["choices"]
    assert server.processes() == []


def test_killed_router_ends_its_own_streams_alone_and_sigterm_drains_every_router(tiny_moe):
    def holders():
        routers = server.processes("ray::ServeReplica")
        return [sum(c.laddr.port == port and c.status == "ESTABLISHED" for c in r.net_connections()) for r in routers]

    def outcome(events):
        try:
            return list(events)[-1]["error"]["message"]
        except httpx.TransportError:
            return "cut"

    flags = ("--num-routers", 2, "--drain-seconds", 2, "--device", "cpu", *LONG_CONTEXT)
    with Server(tiny_moe, *flags) as server, contextlib.ExitStack() as stack:
        port, ranks, streams = int(server.url.rpartition(":")[2]), server.processes(RANK), []
        while not all(holders()):  # the kernel chooses a connection's router
            streams.append(stack.enter_context(endless_stream(server)))
        lost, kept = holders()
        (router := server.processes("ray::ServeReplica")[0]).kill()
        router.wait(60)  # its socket takes connections until it has gone
        wait_for(lambda: health(server) == 200 and metric(server, "vllm:num_requests_running") == kept)
        while len(holders()) < 2 or not all(holders()):  # until its successor has a stream too
            with contextlib.ExitStack() as trial:
                events = trial.enter_context(endless_stream(server))
                if len(holders()) == 2 and all(holders()):
                    stack.enter_context(trial.pop_all())
                    streams.append(events)
        assert server.processes(RANK) == ranks
        server.process.terminate()
        outcomes = list(map(outcome, streams))
        assert outcomes.count("cut") == lost
        assert sum("--drain-seconds" in each for each in outcomes) == kept + 1
        assert server.process.wait(timeout=120) == 0


def test_engines_follow_the_queue_and_a_stream_outlives_its_engine(tiny_moe):
    scaling = ("--max-engines", 2, "--scale-down-seconds", 3, "--drain-seconds", 1, "--max-num-seqs", 4)
    with Server(tiny_moe, *scaling, "--device", "cpu", *LONG_CONTEXT) as server:
        body = {"prompt": [5], "n": 5, "max_tokens": 32_000, "ignore_eos": True, "stream": True}
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=120, trust_env=False):
            server.wait_for_output("Engine 1 is ready")
        wait_for(lambda: metric(server, "vllm:num_requests_running") == 0)
        with endless_stream(server) as first, endless_stream(server) as second:  # one on each engine
            server.wait_for_output(r"Engine \d has been removed")
            wait_for(lambda: len(server.processes(RANK)) == 1 and metric(server, "vllm:num_requests_running") == 2)
            assert "error" not in next(first) and "error" not in next(second)
        with stream(server, max_tokens=8) as events:
            assert "error" not in str(list(events))
        assert "restarting" not in server.output
        assert server.stop(signal.SIGINT) == 0
