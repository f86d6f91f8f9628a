"""A real server through crashes, hangs and SIGTERM."""

import shutil

import httpx
import pytest

from benchmarks.faults import FLAGS, RANK, Injector
from tests.servers import Server, wait_for
from tests.system.calls import LONG_CONTEXT, complete, endless_stream, health, stream

ON_CPU = ("--device", "cpu", *LONG_CONTEXT)


class TestOneServer:
    """These share two ranks, and run in order: the last ends it."""

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tiny_moe):
        with Server(
            tiny_moe, "-tp", "2", "--enable-expert-parallel", "--watchdog-seconds", "20", *FLAGS, *LONG_CONTEXT
        ) as server:
            yield server

    @pytest.fixture(scope="class")
    @classmethod
    def injector(cls, server):
        return Injector(server, seed=0)

    @pytest.mark.parametrize(
        "fault",
        [
            pytest.param("freeze a rank", marks=pytest.mark.slow),
            "kill the scheduler",
            pytest.param("kill a rank", marks=pytest.mark.slow),
            pytest.param("freeze the scheduler", marks=pytest.mark.slow),
        ],
    )
    def test_streams_end_as_if_undisturbed(self, injector, fault):
        assert all(reply.tokens and len(reply.logprobs) >= len(reply.tokens) - 1 for reply in injector.expected)
        assert injector.inject(fault)["problems"] == []

    @pytest.mark.slow
    def test_request_during_a_restart_waits_for_it_while_health_is_503(self, server):
        before = complete(server.url, server.model)["choices"]
        server.processes(RANK)[1].kill()
        wait_for(lambda: health(server) == 503)
        assert complete(server.url, server.model)["choices"] == before
        assert health(server) == 200
        server.wait_for_output(r"Engine 0 is restarting.*rank \d died")

    def test_sigterm_refuses_new_requests_lets_streams_finish_and_a_second_ends_the_rest(self, server):
        with endless_stream(server), stream(server, max_tokens=200) as events:
            server.process.terminate()
            wait_for(lambda: health(server) == 503)
            refused = httpx.post(f"{server.url}/v1/completions", json={"prompt": [5]}, trust_env=False)
            assert refused.status_code == 503 and "shutting down" in refused.text
            assert list(events)[-1]["choices"][0]["finish_reason"] == "length"
            assert server.process.poll() is None
            assert server.stop() == 0
        assert server.processes() == [] and "Traceback" not in server.output


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "tokens", "ending"), [(600, 1000, "length"), (1, 32_000, "--drain-seconds")])
def test_drain_ends_with_the_last_stream_or_at_its_limit(tiny_moe, seconds, tokens, ending):
    with Server(tiny_moe, "--drain-seconds", seconds, *ON_CPU) as server:
        with stream(server, max_tokens=tokens) as events:
            server.process.terminate()
            assert ending in str(list(events)[-1])
        assert server.process.wait(timeout=120) == 0
    assert server.processes() == []


@pytest.mark.slow
def test_restarts_that_keep_failing_end_requests_and_the_command_with_the_cause(tiny_moe, tmp_path):
    model = shutil.copytree(tiny_moe, tmp_path / "model")
    with Server(model, *ON_CPU) as server, endless_stream(server) as events:
        (model / "model.safetensors").unlink()
        server.processes(RANK)[0].kill()
        message = list(events)[-1]["error"]["message"]
        assert "3 restarts failed" in message and "safetensors" in message
        assert server.process.wait(timeout=120) == 1
    assert "The engine has failed" in server.output and server.processes() == []
