"""Refusals, limits, and clients that misbehave."""

import json

import anthropic
import openai
import pytest
from hypothesis import given, seed, settings
from prometheus_client.parser import text_string_to_metric_families

from moeray.serving import limits
from tests.serving.bad_requests import bad_requests
from tests.serving.samples import BODIES, CHAT_TOOL, HELLO
from tests.serving.scripted import CONTEXT, eventually, open_request, scripted_server

CHAT, COMPLETIONS, RESPONSES, MESSAGES = BODIES
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
BROKEN_SCHEMA = {"$ref": "#/missing"}
BROKEN_FORMAT = {"type": "json_schema", "schema": BROKEN_SCHEMA}


def refusal(server, route, fields, status=400):
    response = server.http.post(route, json=BODIES.get(route, {}) | {"stream": True} | fields)
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"logit_bias": {"9999999": 5}}, "logit_bias"),
        ({"logit_bias": {"word": 5}}, "logit_bias"),
        ({"logit_bias": {"1": 1e30}}, "logit_bias"),
        ({"stop_token_ids": [-1]}, "stop_token_ids"),
        ({"seed": 2**64}, "seed"),
        ({"priority": 2**40}, "priority"),
        ({"top_k": 2**70}, "top_k"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"stop": ["a"] * 65}, "64"),
        ({"stop": "a" * 1025}, "1024"),
        ({"structured_outputs": {"json": BROKEN_SCHEMA}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "(a"}}, "structured_outputs"),
        ({"structured_outputs": {"json": {"$ref": "#"}}}, "no text fits it"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs"),
        ({"structured_outputs": {"grammar": "root ::= 1"}}, "structured_outputs.grammar"),
        ({"guided_json": {"enum": ["a" * limits.GRAMMAR_BYTES]}}, str(limits.GRAMMAR_BYTES)),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"use_beam_search": True}, "use_beam_search"),
    ],
)
def test_a_bad_field_is_refused_by_name_on_every_route(server, fields, words):
    for route in BODIES:
        assert words in refusal(server, route, fields)
    assert not server.engine.submits


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        (CHAT, {"logprobs": True, "top_logprobs": 1_000_000}, "top_logprobs: Expected `int` <= 20"),
        (CHAT, {"top_logprobs": 2}, "logprobs"),
        (CHAT, {"n": 129}, "128"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": None}, "messages: this field is required"),
        (CHAT, {"messages": [{"role": "robot"}]}, "messages[0].role"),
        (CHAT, {"messages": IMAGE}, "messages[0].content[0]"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": [CHAT_TOOL], "tool_choice": {"type": "function", "function": {"name": "x"}}}, "'x'"),
        (CHAT, {"tools": [{"function": {"name": "f", "parameters": BROKEN_SCHEMA, "strict": True}}]}, "tools"),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {"schema": BROKEN_SCHEMA}}},
            "response_format",
        ),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": ["a", ""]}, "prompt"),
        (COMPLETIONS, {"prompt": [1, 512]}, "prompt has the token id 512"),
        (COMPLETIONS, {"prompt": ["a"] * 100, "n": 100}, "2048"),
        (COMPLETIONS, {"prompt": "x" * 4000, "n": 128, "echo": True, "logprobs": 20}, "prompt logprobs"),
        (COMPLETIONS, {"prompt": ["a"] * 2048, "guided_json": {"title": "x" * 20_000}}, "characters of grammar"),
        (COMPLETIONS, {"logprobs": 21}, "20"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"best_of": 3}, "best_of"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "web_search"),
        (RESPONSES, {"input": None}, "input"),
        (RESPONSES, {"tools": [{"type": "file_search"}]}, "file_search"),
        (RESPONSES, {"text": {"format": BROKEN_FORMAT}}, "text.format"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"stop_sequences": ["a"] * 65}, "stop_sequences"),
        (MESSAGES, {"output_config": {"format": BROKEN_FORMAT}}, "output_config.format"),
        ("/detokenize", {"tokens": [2**40]}, "tokens"),
        ("/tokenize", {}, "prompt"),
    ],
)
def test_a_routes_own_bad_field_is_refused_by_name(server, route, fields, words):
    assert words in refusal(server, route, fields)
    assert not server.engine.submits


def test_n_cannot_multiply_a_prompt_without_bound(server, monkeypatch):
    monkeypatch.setattr(limits, "TOTAL_PROMPT_TOKENS", 1000)
    assert "1000 prompt tokens" in refusal(server, COMPLETIONS, {"prompt": ["x" * 100] * 2, "n": 6})


@pytest.mark.parametrize("route", BODIES)
def test_a_long_prompt_is_refused_before_the_stream_with_both_lengths(server, route):
    def fields(text):
        return (
            {"prompt": None}
            | {key: text for key in BODIES[route] if key in ("prompt", "input")}
            | ({"messages": [{"role": "user", "content": text}]} if "messages" in BODIES[route] else {})
        )

    message = refusal(server, route, fields("x" * 5000))
    assert "too long: 50" in message and str(CONTEXT) in message
    assert "and more" in refusal(server, route, fields("x " * 2_000_000))


@pytest.mark.parametrize("body", [b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b"", b"[]", b'{"a": NaN}'])
def test_a_body_that_is_no_json_object_is_refused(server, body):
    assert {server.http.post(route, content=body).status_code for route in [*BODIES, "/tokenize"]} == {400}


@pytest.mark.parametrize("depth", [limits.NESTING, 100_000])
def test_deep_nesting_is_refused(server, depth):
    response = server.http.post(COMPLETIONS, content=b'{"prompt": "a", "b": %b}' % (b"[" * depth + b"]" * depth))
    assert response.status_code == 400 and str(limits.NESTING) in response.text


@pytest.mark.parametrize("route", BODIES)
def test_unknown_fields_nulls_and_a_byte_order_mark_are_passed_over(server, route):
    body = BODIES[route] | {"novelty": [1], "temperature": None, "stream": None, "tools": None, "user": "me"}
    assert server.http.post(route, content=json.dumps(body).encode("utf-8-sig")).status_code == 200


def test_another_models_name_is_a_404_unless_any_is_accepted(server, folder_of):
    assert "'m'" in refusal(server, CHAT, {"model": "other"}, 404)
    with scripted_server(folder_of("qwen"), accept_any_model=True) as lenient:
        assert lenient.openai.chat.completions.create(model="other", messages=HELLO).model == "m"


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/chat/completions", "add /v1"),
        ("/v1/v1/messages", "leave /v1 out"),
        ("/v1/embeddings", "the routes are /v1/chat/completions, "),
    ],
)
def test_an_unknown_route_is_a_404_that_leads_to_the_right_one(server, path, advice):
    response = server.http.post(path, json={})
    assert response.status_code == 404
    assert advice in response.json()["error"]["message"]


@pytest.mark.parametrize(("key", "status"), [("secret\n", 200), ("\n", 401)])
def test_a_key_read_from_a_file_may_end_in_a_newline(folder_of, key, status):
    with scripted_server(folder_of("qwen"), api_key=key) as server:
        assert server.http.get("/v1/models").status_code == 401
        assert server.http.get("/v1/models", headers={"x-api-key": "secret"}).status_code == status


def test_the_key_guards_every_route_but_health_and_metrics(folder_of):
    with scripted_server(folder_of("qwen"), api_key="sesame", allowed_origins=["http://page.test"]) as server:
        for path in [*BODIES, "/tokenize", "/detokenize", "/v1/models", "/v1/responses/x", "/unknown", "/health/x"]:
            assert server.http.post(path).status_code == 401
            assert server.http.get(path, headers={"Authorization": "Bearer wrong"}).status_code == 401
        assert server.http.get("/health").status_code == server.http.get("/metrics").status_code == 200
        assert server.openai.completions.create(model="m", prompt="a").choices[0].text == "Hello there"
        assert server.anthropic.messages.create(model="m", messages=HELLO, max_tokens=9).stop_reason == "end_turn"
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            server.anthropic.with_options(api_key="wrong").messages.count_tokens(model="m", messages=HELLO)
        preflight = {"Origin": "http://page.test", "Access-Control-Request-Method": "POST"}
        assert server.http.options(CHAT, headers=preflight).status_code == 200


def test_a_large_body_is_a_413_with_or_without_its_length(folder_of):
    with scripted_server(folder_of("qwen"), max_body_bytes=100) as server:
        assert "100 bytes" in refusal(server, COMPLETIONS, {"prompt": "a" * 100}, 413)
        assert server.http.post(COMPLETIONS, content=iter([b" " * 60] * 2)).status_code == 413


def test_a_full_queue_is_a_429_until_there_is_room(folder_of):
    with scripted_server(folder_of("qwen"), max_queued_sequences=0) as server:
        server.engine.say([], then="hang")
        with open_request(server, COMPLETIONS, {"prompt": ["a", "b"], "n": 128}):
            eventually(lambda: len(server.engine.live) == 256)
            response = server.http.post(CHAT, json=BODIES[CHAT])
            assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        eventually(lambda: not server.engine.live)
        server.engine.reset()
        assert server.http.post(CHAT, json=BODIES[CHAT]).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", BODIES)
def test_a_client_that_leaves_cancels_its_request(server, route, stream):
    server.engine.say([], then="hang")
    with open_request(server, route, {"stream": stream}):
        eventually(lambda: server.engine.live)
    eventually(lambda: not server.engine.live)
    assert len(server.engine.submits) == 1


def test_a_client_that_stops_reading_is_dropped(folder_of, tmp_path):
    log = tmp_path / "log.jsonl"
    with scripted_server(folder_of("qwen"), stalled_client_seconds=0.2, request_log=str(log)) as server:
        server.engine.say("Hello", then="repeat", per_step=16)
        with open_request(server, CHAT, {"stream": True, "n": 4, "logprobs": True, "top_logprobs": 20}):
            eventually(log.read_text)
            assert json.loads(log.read_text())["outcome"] == "cancelled"
            eventually(lambda: not server.engine.live)


def test_an_engine_failure_reaches_each_client_as_an_error(server):
    server.engine.say("Hello", then="error")
    for route in BODIES:
        assert refusal(server, route, {"stream": False}, 500) == "a worker died"
    with pytest.raises(openai.APIError, match="a worker died"):
        list(server.openai.chat.completions.create(model="m", messages=HELLO, stream=True, n=2))
    with pytest.raises(anthropic.APIError, match="a worker died"):
        list(server.anthropic.messages.create(model="m", messages=HELLO, max_tokens=9, stream=True))
    *_, last = server.openai.responses.create(model="m", input="a", stream=True)
    assert (last.type, last.response.error.message) == ("response.failed", "a worker died")


def test_an_engine_that_is_down_makes_health_and_requests_503(folder_of):
    with scripted_server(folder_of("qwen")) as server:
        server.engine.client.disconnect("a worker died")
        assert server.http.get("/health").status_code == 503
        assert "a worker died" in refusal(server, CHAT, {}, 503)


@pytest.mark.parametrize("with_text", [False, True])
def test_the_log_and_the_metrics_count_what_clients_saw(folder_of, tmp_path, with_text):
    log = tmp_path / "log.jsonl"
    with scripted_server(folder_of("qwen"), request_log=str(log), request_log_text=with_text) as server:
        reply = server.openai.chat.completions.create(model="m", messages=[{"role": "user", "content": 'se\n"cret'}])
        eventually(log.read_text)
        refusal(server, CHAT, {"messages": [{"role": "cret"}]})
        families = text_string_to_metric_families(server.http.get("/metrics").text)
    ran, refused = map(json.loads, log.read_text().splitlines())
    assert (ran["request_id"], ran["outcome"], ran["output_tokens"]) == (
        reply.id,
        "done",
        reply.usage.completion_tokens,
    )
    assert (refused["status"], refused["param"]) == (400, "messages[0].role")
    assert ("cret" in log.read_text()) == ("Hello there" in log.read_text()) == with_text
    values = {sample.name: sample.value for family in families for sample in family.samples if sample.value}
    assert values["vllm:request_prompt_tokens_sum"] == reply.usage.prompt_tokens
    assert values["vllm:time_to_first_token_seconds_count"] == values["moeray:request_errors_total"] == 1


def test_generated_bad_requests_get_no_5xx(server):
    @seed(4)
    @settings(max_examples=800, deadline=None, database=None)
    @given(bad_requests())
    def send(request):
        route, body = request
        response = server.http.post(route, content=json.dumps(body))
        assert response.status_code in (200, 400, 404), response.text

    server.engine.say("Hello there", then="repeat", per_step=1000)
    send()
    assert server.http.post(CHAT, json=BODIES[CHAT] | {"max_tokens": 2}).status_code == 200
