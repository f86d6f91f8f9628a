"""Metrics, logs and traces, on scripted engines. tests/deploy/test_prometheus.py has a real server."""

import json
import logging
import os
import socket
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from moeray.cluster.totals import Totals
from moeray.errors import StartupError
from moeray.serving.settings import ServerSettings
from tests.serving.collector import collector
from tests.serving.samples import BODIES
from tests.serving.scripted import eventually, open_request, scripted_server

CHAT = "/v1/chat/completions"
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def scrape(server, **query):
    """By name, then the values of the labels beside the model's."""
    families = text_string_to_metric_families(server.http.get("/metrics", params=query).text)
    samples = [sample for family in families for sample in family.samples]
    return {" ".join([s.name, *(v for k, v in s.labels.items() if k != "model_name")]): s.value for s in samples}


def chat(server, headers=None, **fields):
    return server.http.post(CHAT, json=BODIES[CHAT] | fields, headers=headers)


@pytest.fixture
def router(folder_of):
    """Makes routers that share a supervisor, which can be cut off."""
    totals = Totals()

    async def tally(tally):
        if router.cut_off:
            raise ConnectionError
        return totals.add(tally)

    def router():
        return scripted_server(folder_of("qwen"), tally=tally)

    router.cut_off = False
    return router


def test_token_counters_are_the_sums_of_the_replies_usage(folder_of):
    with scripted_server(folder_of("qwen")) as server:
        server.engine.say("Hello there, the weather in Paris is sunny.", per_step=3)
        replies = [chat(server, n=3), chat(server, stop="weather"), chat(server, max_tokens=2)]
        replies.append(server.http.post("/v1/completions", json={"prompt": ["Hello", "there 1"], "max_tokens": 0}))
        seen = scrape(server)
    for ours, theirs in (("prompt", "prompt"), ("generation", "completion")):
        counted = sum(reply.json()["usage"][f"{theirs}_tokens"] for reply in replies)
        assert seen[f"vllm:{ours}_tokens_total"] == seen[f"vllm:request_{ours}_tokens_sum"] == counted
    assert (seen["vllm:request_success_total stop"], seen["vllm:request_success_total length"]) == (4, 3)
    assert seen["vllm:e2e_request_latency_seconds_count"] == seen["vllm:request_queue_time_seconds_count"] == 4
    assert [seen[f"vllm:request_generation_tokens_bucket {le}"] for le in ("1.0", "2.0", "+Inf")] == [1, 2, 4]
    assert seen["vllm:request_queue_time_seconds_sum"] == 4 * server.engine.QUEUE_SECONDS


def test_errors_count_once_by_kind_and_no_client_adds_a_series(folder_of, monkeypatch):
    with scripted_server(folder_of("qwen")) as server:
        chat(server)
        before = scrape(server)
        chat(server, model="other"), server.http.get("/nowhere"), chat(server, n=0), server.http.get(CHAT)
        server.engine.say("Hello", then="error")
        chat(server), chat(server, stream=True)
        server.engine.say("Hello", then="hang")
        with open_request(server, CHAT, {}):
            eventually(lambda: server.engine.live)
        eventually(lambda: not server.engine.live)
        monkeypatch.setattr("moeray.serving.protocols.openai_chat.read", None)
        assert chat(server, {"connection": "close"}).status_code == 500
        after = scrape(server)
    errors = {name.split()[1]: count for name, count in after.items() if "errors" in name and count}
    assert errors == {"404": 2, "400": 1, "405": 1, "failed": 2, "cancelled": 1, "500": 1}
    assert after.keys() == before.keys()


def test_each_router_reports_all_routers_work_also_after_one_has_gone(router):
    with router() as first, router() as second:
        tokens = chat(first).json()["usage"]["completion_tokens"]
        chat(second), chat(second)
        eventually(lambda: scrape(first)["vllm:generation_tokens_total"] == 3 * tokens)
        assert scrape(first) == scrape(second) and scrape(first)["moeray:routers"] == 2
        assert (bool(scrape(second, once="true")), scrape(first, once="true")) == (True, {})
        chat(first)
    with router() as third:
        assert scrape(third)["vllm:generation_tokens_total"] == 4 * tokens


def test_a_router_that_is_cut_off_gives_no_stale_totals_and_loses_no_count(router):
    with router() as server:
        router.cut_off = True
        assert chat(server).status_code == 200
        seen = scrape(server, once="true")
        assert seen["moeray:ready"] == 1 and not any("total" in name for name in seen)
        router.cut_off = False
        eventually(lambda: scrape(server).get("vllm:request_success_total stop") == 1)


@pytest.fixture
def loggers_put_back():
    loggers = map(logging.getLogger, ("moeray", "uvicorn", "opentelemetry", "asyncio"))
    before = [(logger, logger.handlers, logger.propagate, logger.level) for logger in loggers]
    yield
    for logger, logger.handlers, logger.propagate, level in before:
        logger.setLevel(level)


def test_json_logs_carry_the_id_that_the_client_got(folder_of, capsys, monkeypatch, loggers_put_back):
    forged = '"} {"level": "error'
    with scripted_server(folder_of("qwen"), log_format="json") as server:
        replies = [chat(server, {"x-request-id": forged}), server.http.get("/a%0Ab")]
        monkeypatch.setattr("moeray.serving.protocols.openai_chat.read", None)
        chat(server)
    lines = {line.get("outcome"): line for line in map(json.loads, capsys.readouterr().err.splitlines())}
    done, refused, failed, traceback = (lines[outcome] for outcome in ("done", "refused", "failed", None))
    assert [done["request_id"], refused["request_id"]] == [reply.headers["x-request-id"] for reply in replies]
    assert (done["caller_request_id"], done["status"], refused["route"]) == (forged, 200, "/a\nb")
    assert (failed["level"], failed["request_id"]) == ("error", traceback["request_id"])
    assert "TypeError" in traceback["exception"]


def test_whatever_the_command_prints_or_ray_forwards_is_a_line_of_json():
    program = r"""
import sys, typer
from moeray.serving.monitoring.logs import print_as_json
print_as_json()
typer.echo('Ready at "here"\n\n  curl')
print('\x1b[36m(ServeReplica:moeray:Router pid=7, ip=192.0.2.1)\x1b[0m {"time": "then", "request_id": "req_1"}')
print("(WorkerActor pid=8) [1, 2]")
sys.exit("Error: no")
"""
    done = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    ready, _, router, worker, error = map(json.loads, done.stdout.splitlines())
    assert [line["message"] for line in (ready, worker, error)] == ['Ready at "here"', "[1, 2]", "Error: no"]
    assert router == {"time": "then", "request_id": "req_1", "source": "ServeReplica:moeray:Router pid=7, ip=192.0.2.1"}


def test_a_clients_text_cannot_steer_rays_forwarding_of_a_line(folder_of, capsys, loggers_put_back):
    from ray._private.worker import print_worker_logs

    texts = ["__ray_tqdm_magic_token__", ":info_message:"]
    with scripted_server(folder_of("qwen"), log_format="json") as server:
        for text in texts:
            chat(server, {"x-request-id": text})
    print_worker_logs({"pid": 7, "lines": capsys.readouterr().err.splitlines()}, sys.stdout, ignore_prefix=True)
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    assert [line["caller_request_id"] for line in lines] == texts


def test_a_request_log_that_cannot_be_written_is_refused_before_the_model_is_read(tmp_path):
    flags = ["--port", "0", "--request-log", "~/absent/log"]
    command = [sys.executable, "-m", "moeray", "serve", "./never-read", *flags]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HOME": str(tmp_path)})
    assert f"{tmp_path}/absent/log cannot be written" in done.stderr and "Traceback" not in done.stderr


def test_ray_is_imported_late_enough_to_keep_lines_that_look_alike():
    program = """
import atexit, sys
from moeray.serving.cli import main
atexit.register(lambda: print(sys.modules["ray"]._private.ray_constants.RAY_DEDUP_LOGS))
main()
"""
    with socket.create_server(("127.0.0.1", 0)) as taken:  # so that the command ends before it starts a cluster
        flags = ["--log-format", "json", "--port", str(taken.getsockname()[1])]
        done = subprocess.run([sys.executable, "-c", program, "serve", "never-read", *flags], capture_output=True)
    assert b"in use" in done.stderr and json.loads(done.stdout)["message"] == "False"


def attributes(owner):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in owner.attributes}


@pytest.mark.parametrize("way", ["http", "grpc", "variable"])
def test_each_request_is_a_span_under_its_callers(folder_of, tmp_path, monkeypatch, way):
    log = tmp_path / "log"
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    with collector("grpc" if way == "grpc" else "http") as (url, spans):
        if way == "variable":
            monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        endpoint = None if way == "variable" else url
        with scripted_server(folder_of("qwen"), otlp_traces_endpoint=endpoint, request_log=str(log)) as server:
            reply = chat(server, {"traceparent": f"00-{TRACE}-{PARENT}-01"}).json()
            chat(server, {"traceparent": f"00-{TRACE}-{PARENT}-00"})  # which the caller does not sample
            server.http.get("/health"), server.http.get("/metrics")
            server.http.get("/v1/responses/secret", headers={"traceparent": "nonsense"})
            server.engine.say("Hello", then="error")
            chat(server, stream=True)
            eventually(lambda: len(spans) >= 3)
    (resource, done), (_, refused), (_, failed) = sorted(spans, key=lambda pair: pair[1].start_time_unix_nano)
    assert (done.trace_id.hex(), done.parent_span_id.hex(), done.name) == (TRACE, PARENT, f"POST {CHAT}")
    assert (attributes(resource)["service.name"], attributes(done)["gen_ai.response.id"]) == ("moeray", reply["id"])
    assert attributes(done)["gen_ai.usage.output_tokens"] == reply["usage"]["completion_tokens"]
    [line] = [json.loads(line) for line in log.read_text().splitlines() if reply["id"] in line]
    assert line["trace_id"] == TRACE and (done.end_time_unix_nano - done.start_time_unix_nano) / 1e9 >= line["seconds"]
    assert (refused.name, refused.parent_span_id, refused.status.code) == ("GET /v1/responses/{id}", b"", 0)
    assert failed.status.code == failed.status.STATUS_CODE_ERROR


@pytest.mark.parametrize("endpoint", ["collector:4317", "ftp://collector", "http://", "http://collector:port"])
def test_an_endpoint_that_cannot_work_is_refused_before_anything_loads(endpoint):
    with pytest.raises(StartupError, match="--otlp-traces-endpoint"):
        ServerSettings(otlp_traces_endpoint=endpoint)


def test_without_an_endpoint_nothing_of_the_tracing_sdk_is_imported(folder_of):
    program = f"""
import sys
from moeray.cluster.client import EngineClient
from moeray.serving.app import EngineConfig, ServerSettings, create_models_app
create_models_app([(EngineConfig(model={str(folder_of("qwen"))!r}), ServerSettings(), EngineClient(None))])
print([name for name in sys.modules if name.startswith(("opentelemetry.sdk", "opentelemetry.exporter", "grpc"))])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
