"""Chat and completions through OpenAI's client, against a scripted engine."""

import json

import openai
import pytest

from tests.serving.samples import CHAT_TOOL, HELLO, RESPONSES_TOOL, calls_in, events_of
from tests.serving.scripted import CONTEXT, scripted_server, write_model


def chat(server, **fields):
    return server.openai.chat.completions.create(**{"model": "m", "messages": HELLO} | fields)


def streamed(server, **fields):
    with server.openai.chat.completions.stream(**{"model": "m", "messages": HELLO} | fields) as stream:
        return stream.get_final_completion()


def complete(server, **fields):
    return server.openai.completions.create(**{"model": "m", "prompt": "Hello"} | fields)


@pytest.mark.parametrize("ask", [chat, streamed])
def test_n_choices_each_have_the_text_and_its_logprobs(server, ask):
    choices = ask(server, n=3, logprobs=True, top_logprobs=2, seed=7).choices
    assert [(choice.index, choice.message.content) for choice in choices] == [(i, "Hello there") for i in range(3)]
    assert [(order.sampling.seed, order.sampling.index) for order in server.engine.submits] == [(7, 0), (7, 1), (7, 2)]
    entries = choices[2].logprobs.content
    assert [entry.token for entry in entries] == ["Hello", " there", "<|end|>"]
    assert entries[1].bytes == list(b" there")
    assert [top.logprob for top in entries[0].top_logprobs] == [-0.5, -1.5]


def test_every_sampling_field_reaches_the_engine(server):
    own = {"temperature": 0.5, "top_p": 0.9, "presence_penalty": 1.0, "frequency_penalty": -1.0, "max_tokens": 9}
    extra = {"top_k": 5, "min_p": 0.1, "repetition_penalty": 1.2, "min_tokens": 2, "stop_token_ids": [3]}
    chat(server, **own, logit_bias={"7": -100}, extra_body=extra | {"ignore_eos": True, "max_tokens": 2})
    expected = own | extra | {"logit_bias": {7: -100}, "max_tokens": 2}
    assert {name: getattr(server.engine.sampling, name) for name in expected} == expected


def test_priority_and_cache_salt_reach_the_engine(server):
    chat(server, extra_body={"priority": -3, "cache_salt": "tenant"})
    assert (server.engine.submits[0].priority, server.engine.submits[0].cache_salt) == (-3, "tenant")


def test_defaults_come_from_the_generation_config(tmp_path):
    folder = write_model(tmp_path, "qwen", {"temperature": 0.6, "top_k": 20, "eos_token_id": [5, 6]})
    with scripted_server(folder) as server:
        chat(server, top_p=0.5)
        sampling = server.engine.sampling
        assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.6, 20, 0.5)
        assert {5, 6} < set(sampling.stop_token_ids)


def test_requests_with_no_seed_get_different_ones(server):
    chat(server), chat(server)
    assert len({order.sampling.seed for order in server.engine.submits}) == 2


def test_an_oversized_budget_is_cut_to_the_context(server):
    chat(server, max_completion_tokens=128_000)
    assert server.engine.sampling.max_tokens + len(server.engine.submits[0].prompt) == CONTEXT


def test_a_vanishing_temperature_is_greedy(server):
    chat(server, temperature=1e-30)
    assert server.engine.sampling.temperature == 0


@pytest.mark.parametrize("per_step", [1, 100])
def test_no_part_of_a_stop_string_is_sent_and_the_sequence_is_cancelled(server, per_step):
    server.engine.say("1, 2, 3, 5, 3, 4, 5, 6", per_step, then="hang")
    pieces = [chunk.choices[0].delta.content or "" for chunk in chat(server, stop=["3, 4"], stream=True)]
    whole = chat(server, stop="3, 4")
    assert "".join(pieces) == whole.choices[0].message.content == "1, 2, 3, 5, "
    assert (whole.choices[0].finish_reason, whole.choices[0].stop_reason) == ("stop", "3, 4")
    assert whole.usage.completion_tokens == len(server.engine.tokenizer.encode("1, 2, 3, 5, 3, 4").ids)
    chat(server, max_tokens=1)
    assert not server.engine.live


def test_a_stop_string_can_be_kept_and_waits_for_min_tokens(server):
    server.engine.say("x;y;z;w")
    reply = chat(server, stop=";", extra_body={"include_stop_str_in_output": True, "min_tokens": 3})
    assert reply.choices[0].message.content == "x;y;"


@pytest.mark.parametrize(("max_tokens", "text"), [(None, "🦜龘"), (6, "🦜")])
def test_a_character_split_over_tokens_arrives_whole_or_not_at_all(server, max_tokens, text):
    server.engine.say("🦜龘")
    pieces = [chunk.choices[0].delta.content for chunk in chat(server, stream=True, max_tokens=max_tokens)]
    assert [piece for piece in pieces if piece] == list(text)


def test_spare_rows_of_the_vocabulary_are_no_text(server):
    hello, there = server.engine.script
    server.engine.say([hello, 511, 510, there])
    choice = chat(server, logprobs=True).choices[0]
    assert choice.message.content == "Hello there"
    assert choice.logprobs.content[1].token == ""


def test_usage_counts_cached_and_reasoning_tokens(server):
    server.engine.say("<think>\nHello\n</think>\n\nHello there", cached=4)
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True})
    whole = chat(server)
    assert last.choices == [] and all(chunk.usage is None for chunk in chunks)
    assert last.usage == whole.usage
    assert whole.usage.prompt_tokens_details.cached_tokens == 4
    assert whole.usage.completion_tokens_details.reasoning_tokens == 5
    assert (whole.choices[0].message.reasoning_content, whole.choices[0].message.content) == ("Hello", "Hello there")


def test_continuous_usage_is_in_every_chunk(server):
    chunks = list(complete(server, stream=True, stream_options={"continuous_usage_stats": True}))
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts) and counts[-1] == 3


def test_reasoning_that_the_prompt_opened_is_found_and_ignores_stop_strings(server):
    server.engine.say("a;b</think>c;d")
    message = chat(server, stop=";", extra_body={"chat_template_kwargs": {"open_thinking": True}}).choices[0].message
    assert (message.reasoning, message.content) == ("a;b", "c")


def test_thinking_can_be_turned_off_or_given_a_budget(server):
    chat(server, reasoning_effort="none")
    assert server.engine.prompt.endswith("<think></think>")
    chat(server, extra_body={"thinking_token_budget": 12})
    assert (server.engine.sampling.thinking.budget, server.engine.sampling.thinking.opened) == (12, False)


def test_all_of_a_history_reaches_the_template(server):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [
        {"role": "developer", "content": "rule"},
        {"role": "system", "content": "law"},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": "three", "reasoning_content": "hmm", "tool_calls": None},
        {"role": "system", "content": "late"},
    ]
    chat(server, messages=messages)
    assert server.engine.prompt == (
        "<|role|>system: rule\n\nlaw<|end|><|role|>user: one\ntwo<|end|>"
        "<|role|>assistant: <think>hmm</think>three<|end|><|role|>user: late<|end|><|role|>assistant:"
    )


def test_a_template_with_no_system_role_still_gets_the_words(server_of):
    server = server_of("plain")
    chat(server, messages=[{"role": "system", "content": "rule"}, *HELLO, *HELLO])
    assert server.engine.prompt == "[user] rule\n\nHello\n\nHello"


def test_the_final_message_can_be_continued(server):
    chat(
        server, messages=[*HELLO, {"role": "assistant", "content": "Hi, "}], extra_body={"continue_final_message": True}
    )
    assert server.engine.prompt.endswith("assistant: Hi, ")


@pytest.mark.parametrize("family", ["qwen", "granite", "llama"])
@pytest.mark.parametrize("strict", [False, True])
def test_parallel_calls_are_parsed_and_can_be_sent_back(server_of, family, strict):
    server = server_of(family)
    server.engine.say(calls_in(family, "Paris", 'Zü"rich}'))
    tool = CHAT_TOOL | {"function": CHAT_TOOL["function"] | {"strict": strict}}
    choice = (streamed if strict else chat)(server, tools=[tool]).choices[0]
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    assert [json.loads(call.function.arguments) for call in calls] == [{"city": "Paris"}, {"city": 'Zü"rich}'}]
    assert calls[0].id != calls[1].id
    assert (server.engine.sampling.grammar is not None) == strict

    results = [{"role": "tool", "tool_call_id": call.id, "content": f"result {i}"} for i, call in enumerate(calls)]
    chat(server, messages=[*HELLO, choice.message, *results], tools=[tool])
    for words in ('{"city": "Paris"}', '{"city": "Zü\\"rich}"}', "result 0", "result 1"):
        assert words in server.engine.prompt


def test_arguments_stream_as_they_come(server):
    server.engine.say("Let me look.\n" + calls_in("qwen", "Rome"))
    deltas = [chunk.choices[0].delta for chunk in chat(server, tools=[CHAT_TOOL], stream=True)]
    head, *rest = [delta.tool_calls[0] for delta in deltas if delta.tool_calls]
    assert "".join(delta.content or "" for delta in deltas) == "Let me look."
    assert (head.function.name, head.function.arguments) == ("get_weather", "")
    assert len(rest) > 1 and "".join(call.function.arguments for call in rest) == '{"city": "Rome"}'


def test_without_parallel_calls_the_reply_ends_after_the_first(server):
    server.engine.say(calls_in("qwen", "Rome", "Oslo"), then="hang")
    choice = chat(server, tools=[CHAT_TOOL], parallel_tool_calls=False).choices[0]
    assert (choice.finish_reason, len(choice.message.tool_calls)) == ("tool_calls", 1)


@pytest.mark.parametrize("max_tokens", [5, 30])
def test_a_call_cut_short_finishes_with_length(server, max_tokens):
    server.engine.say(calls_in("qwen", "Llanfairpwllgwyngyll"))
    choice = chat(server, tools=[CHAT_TOOL], tool_choice="required", max_tokens=max_tokens).choices[0]
    assert (choice.finish_reason, choice.message.content or None) == ("length", None)


@pytest.mark.parametrize("family", ["qwen", "granite", "llama", "qwen3_xml"])
def test_a_call_that_a_stop_string_cuts_is_not_reported_as_made(server_of, family):
    server = server_of(family)
    server.engine.say("</think>" * (family == "qwen3_xml") + calls_in(family, "New York"))
    choice = chat(server, tools=[CHAT_TOOL], stop="York").choices[0]
    assert (choice.finish_reason, choice.stop_reason) == ("stop", "York")
    assert choice.message.tool_calls[0].function.arguments.rstrip() == '{"city": "New'
    if family != "llama":  # whose calls have no opener, so that this much could be text
        assert not chat(server, tools=[CHAT_TOOL], stop="get_w").choices[0].message.content

    response = server.openai.responses.create(
        model="m", input="Hi", tools=[RESPONSES_TOOL], extra_body={"stop": "York"}
    )
    assert response.status == response.output[-1].status == "incomplete"


@pytest.mark.parametrize(("family", "stop"), [("qwen", "</tool_call>"), ("qwen3_xml", "</function>")])
def test_a_stop_at_a_calls_end_leaves_it_made(server_of, family, stop):
    server = server_of(family)
    server.engine.say("</think>" * (family == "qwen3_xml") + calls_in(family, "Paris"))
    choice = chat(server, tools=[CHAT_TOOL], stop=stop).choices[0]
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == (
        "tool_calls",
        '{"city": "Paris"}',
    )


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("llama", '{"name": "Ada", "age": 36}'),
        ("granite", "[1] See {this}. "),
        ("granite", '{"name": "Ada"}'),
        ("qwen", "Write <tool_call> tags."),
    ],
)
def test_text_that_only_looks_like_a_call_stays_text(server_of, family, text):
    server = server_of(family)
    server.engine.say(text)
    choice = chat(server, tools=[CHAT_TOOL]).choices[0]
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (text, None, "stop")


def test_tool_choice_none_hides_the_tools(server):
    chat(server, tools=[CHAT_TOOL], tool_choice="none")
    assert "get_weather" not in server.engine.prompt


def test_tools_are_refused_where_the_template_would_drop_them(server_of):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(server_of("plain"), tools=[CHAT_TOOL])
    assert refusal.value.param == "tools"


def test_a_model_with_no_template_serves_completions_only(server_of):
    server = server_of("none")
    assert complete(server).choices[0].text == "Hello there"
    with pytest.raises(openai.BadRequestError, match="--chat-template"):
        chat(server)


def test_batched_prompts_are_numbered_prompt_by_prompt(server):
    reply = complete(server, prompt=[[1, 2], [3]], n=2, extra_body={"return_token_ids": True})
    assert [choice.prompt_token_ids for choice in reply.choices] == [[1, 2], [1, 2], [3], [3]]
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 12)


def test_echo_gives_the_prompt_with_its_logprobs(server):
    choice = complete(server, prompt="Hello there", echo=True, logprobs=1, max_tokens=1).choices[0]
    assert choice.text == "Hello thereHello"
    assert choice.logprobs.tokens == ["Hello", " there", "Hello"]
    assert choice.logprobs.token_logprobs == [None, -0.5, -0.5]
    assert choice.logprobs.top_logprobs == [None, {" there": -0.5}, {"Hello": -0.5}]
    assert choice.logprobs.text_offset == [0, 5, 11]


def test_a_long_echo_streams_the_logprobs_that_the_whole_reply_has(server):
    fields = {"prompt": list(range(200)), "echo": True, "logprobs": 2}
    tables = [chunk.choices[0].logprobs for chunk in complete(server, **fields, stream=True)]
    whole = complete(server, **fields).choices[0].logprobs
    assert [top for table in tables for top in table.top_logprobs] == whole.top_logprobs
    assert [offset for table in tables for offset in table.text_offset] == whole.text_offset


def test_no_tokens_can_be_asked_for_to_score_a_prompt(server):
    reply = complete(server, prompt="Hello there", echo=True, logprobs=0, max_tokens=0)
    assert (reply.choices[0].text, reply.choices[0].logprobs.token_logprobs) == ("Hello there", [None, -0.5])
    assert reply.usage.completion_tokens == 0


def test_tokens_that_gathered_go_out_as_one_chunk(server):
    server.engine.say("Hello there, the weather in Paris", per_step=100)
    events = events_of(server.http.post("/v1/completions", json={"prompt": "a", "stream": True}))
    assert [event["choices"][0]["text"] for event in events] == ["Hello there, the weather in Paris"]


def test_tokenize_and_detokenize_are_inverses_and_see_the_template(server):
    tokens = server.http.post("/tokenize", json={"messages": HELLO}).json()["tokens"]
    chat(server)
    assert tokens == server.engine.submits[0].prompt
    assert server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == server.engine.prompt
    named = server.http.post("/tokenize", json={"prompt": "Hello é", "return_token_strs": True}).json()
    assert (named["count"], named["token_strs"]) == (4, ["Hello", " ", "bytes:\\xc3", "bytes:\\xa9"])


def test_both_clients_list_the_model(server):
    assert [model.id for model in server.openai.models.list()] == ["m"]
    assert [model.id for model in server.anthropic.models.list()] == ["m"]
    assert server.openai.models.retrieve("m").max_model_len == CONTEXT
