"""What the router's grammars allow, checked with llguidance's own matcher."""

import pytest
from llguidance import LLMatcher, LLTokenizer

from moeray.config import EngineConfig
from moeray.messages import GRAMMAR_FAILED, Admission, Sampling
from moeray.serving.text.tokenizer import Tokenizer
from tests.serving.samples import CHAT_TOOL, CITY, FUNCTION, HELLO, calls_in
from tests.serving.scripted import VOCABULARY

OTHER_TOOL = {"function": {"name": "get_time"}}
STRICT_TOOL = {"function": FUNCTION | {"strict": True}}
NAMED = {"type": "function", "function": {"name": "get_weather"}}
FAMILIES = ["qwen", "granite", "llama"]


def allowed_by(server, **fields):
    response = server.http.post("/v1/chat/completions", json={"messages": HELLO} | fields)
    assert response.status_code == 200, response.text
    tokenizer, sampling = server.engine.tokenizer, server.engine.sampling
    vocabulary = LLTokenizer(tokenizer.to_str(), eos_token=sampling.stop_token_ids)

    def allowed(text):
        matcher = LLMatcher(vocabulary, sampling.grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(tokenizer.encode(text).ids) and matcher.is_accepting()

    return allowed


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"response_format": {"type": "json_object"}}, '{"a": [1, 2]}', "[1]"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}, '{"city": "é"}', '{"city": 1}'),
        ({"structured_outputs": {"json": '{"type": "integer"}'}}, "12", "1.5"),
        ({"structured_outputs": {"regex": r"\d+/\d+\n\"\\"}}, '1/2\n"\\', "1/2"),
        ({"structured_outputs": {"regex": r"^a\/b$"}}, "a/b", "a"),
        ({"structured_outputs": {"choice": ["a.b", 'say "🦜"\n', ""]}}, 'say "🦜"\n', "axb"),
        ({"structured_outputs": {"choice": ["a\x7f"]}}, "a\x7f", "a"),
    ],
)
def test_a_structured_output_allows_its_form_alone(server, fields, good, bad):
    allowed = allowed_by(server, **fields)
    assert allowed(good) and not allowed(bad)


@pytest.mark.parametrize("family", FAMILIES)
def test_required_allows_only_calls_that_fit_their_schema(server_of, family):
    allowed = allowed_by(server_of(family), tools=[CHAT_TOOL, OTHER_TOOL], tool_choice="required")
    call = calls_in(family, "Paris")
    assert allowed(call) and allowed(calls_in(family, "Paris", "Rome"))
    assert allowed(call.replace("get_weather", "get_time").replace('{"city": "Paris"}', "{}"))
    assert not any(map(allowed, ["Hello", "", call.replace("city", "town"), call.replace("get_", "set_")]))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_named_choice_allows_one_call_of_that_tool(server_of, family):
    allowed = allowed_by(server_of(family), tools=[CHAT_TOOL, OTHER_TOOL], tool_choice=NAMED)
    call = calls_in(family, "Paris")
    assert allowed(call)
    assert not allowed(calls_in(family, "Paris", "Rome")) and not allowed(call.replace("get_weather", "get_time"))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_strict_tool_leaves_the_model_free_to_talk_but_not_to_call_wrongly(server_of, family):
    allowed = allowed_by(server_of(family), tools=[STRICT_TOOL])
    call = calls_in(family, "Paris")
    assert allowed("Hello\nthere {1} <b>") and allowed(call)
    assert allowed("Looking.\n" + call)
    assert not allowed(call.replace("city", "town"))


@pytest.mark.parametrize("fields", [{}, {"tool_choice": "required"}, {"response_format": {"type": "json_object"}}])
def test_granite_may_open_a_call_in_plain_text_as_the_real_one_does(server_of, fields):
    allowed = allowed_by(server_of("granite"), tools=[STRICT_TOOL], **fields)
    call = calls_in("granite", "Paris").replace("<|tool_call|>", "<tool_call>")
    assert allowed(call) and not allowed(call.replace("city", "town"))
    assert allowed("Looking. " + call) == (not fields)


def test_granite_may_leave_out_the_opener_and_the_list_as_the_real_one_does(server_of):
    server, calls = server_of("granite"), calls_in("granite", "Paris").removeprefix("<|tool_call|>")
    allowed = allowed_by(server, tools=[STRICT_TOOL])
    for bare in calls, calls[1:-1]:
        assert allowed(bare) and not allowed(bare.replace("city", "town"))
        server.engine.say(bare + "}")  # which it adds, unless a grammar stops it
        message = server.openai.chat.completions.create(model="m", messages=HELLO, tools=[CHAT_TOOL]).choices[0].message
        assert [call.function.arguments for call in message.tool_calls] == ['{"city": "Paris"}']
    assert not message.content


def test_json_that_a_continued_message_has_begun_is_refused_and_other_text_may_lead_to_a_form(server):
    def continuing(text):
        return {"messages": [*HELLO, {"role": "assistant", "content": text}], "continue_final_message": True}

    response = server.http.post("/v1/chat/completions", json=continuing('```\n{"a":') | {"guided_json": CITY})
    assert response.status_code == 400 and "guided_json starts" in response.text
    assert allowed_by(server, guided_json=CITY, **continuing("[Answer]"))('{"city": "Rome"}')
    assert allowed_by(server, guided_choice=["a]"], **continuing("["))("a]")


def test_a_response_format_leaves_the_tools_callable(server):
    allowed = allowed_by(server, tools=[CHAT_TOOL], response_format={"type": "json_object"})
    assert allowed("{}") and allowed(calls_in("qwen", "Paris")) and not allowed("Hello")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [({"type": "array", "uniqueItems": True}, "uniqueItems"), ({"pattern": r"^(?!\.)\S+@\S+$"}, "look-around")],
)
def test_a_keyword_that_no_grammar_expresses_is_refused_only_for_a_strict_tool(server, schema, cause):
    function = {"name": "f", "parameters": {"properties": {"enum": schema}}}
    for strict, status in ((False, 200), (True, 400)):
        body = {"messages": HELLO, "tools": [{"function": function | {"strict": strict}}], "tool_choice": "required"}
        response = server.http.post("/v1/chat/completions", json=body)
        assert (response.status_code, cause in response.text) == (status, strict)


@pytest.mark.parametrize("name", ["enum", "properties"])
def test_a_look_around_is_passed_over_in_a_definition_with_a_keywords_name(server, name):
    parameters = {"properties": {"city": {"$ref": f"#/$defs/{name}"}}, "$defs": {name: {"pattern": r"^(?!\.)"}}}
    tool = {"function": {"name": "get_weather", "parameters": parameters}}
    assert allowed_by(server, tools=[tool], tool_choice="required")(calls_in("qwen", "Paris"))


def test_a_request_with_a_slow_grammar_waits_until_the_workers_have_compiled_it(server):
    server.engine.pending_probes = 2
    words = [f"word {number * 7919}" for number in range(5000)]
    assert allowed_by(server, guided_choice=words, priority=-5)(words[-1])
    assert (len(server.engine.probes), len(server.engine.submits)) == (3, 1)
    assert all(probe.priority < -5 for probe in server.engine.probes)


def chain_of_references(length):
    links = {str(place): {"$ref": f"#/$defs/{place + 1}"} for place in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"guided_json": chain_of_references(6000)}, "nests too deeply"), ({"guided_regex": "a?" * 100_000}, "0.2 s")],
    ids=["stack", "time"],
)
def test_a_grammar_that_would_crash_or_hang_its_compiler_is_refused(server, monkeypatch, fields, cause):
    monkeypatch.setattr("moeray.serving.limits.GRAMMAR_SECONDS", 0.2)
    response = server.http.post("/v1/chat/completions", json={"messages": HELLO} | fields)
    assert response.status_code == 400 and cause in response.text
    assert allowed_by(server, guided_json=chain_of_references(100) | {"title": cause})("null")


def test_a_grammar_with_slow_masks_is_ended_and_its_neighbours_go_on(folder_of, monkeypatch):
    import numpy as np
    import torch

    from moeray.workers.sampling import grammar
    from moeray.workers.sampling.rules import Draws

    monkeypatch.setattr(grammar, "MASK_SECONDS", 0.002)
    monkeypatch.setattr(grammar, "OVERRUN_SECONDS", 0.02)
    rule = grammar.Grammars(EngineConfig(model=str(folder_of("qwen"))))
    letter = Tokenizer(folder_of("qwen")).token_id("a")
    for row, regex in enumerate(["a+", "(a{100}){100}{10}"]):
        rule.admit(Admission(row, [9], 1, 0, Sampling(max_tokens=99, grammar=f"start: /{regex}/")))
    history, errors = [9], {}
    while not errors and len(history) < 50:
        logits = torch.zeros(2, VOCABULARY)
        rule.apply(logits, Draws(np.arange(2), None, None, None, lambda row: history, errors))
        assert logits.isfinite().nonzero().tolist() == [[0, letter], [1, letter]]  # as on a rank whose clock is kinder
        history.append(letter)
    assert errors == {1: f"{GRAMMAR_FAILED}: {grammar.TOO_SLOW}"}
