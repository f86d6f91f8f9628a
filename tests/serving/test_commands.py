"""chat, generate, perplexity and bench, against a scripted engine."""

import json
import math
import shutil
import subprocess
import sys

import pytest
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from typer.testing import CliRunner

from moeray.errors import StartupError
from moeray.serving.cli import app
from moeray.serving.commands.scoring import windows
from moeray.serving.errors import GenerationError, RequestError


def moeray(*arguments, input=None):
    return CliRunner().invoke(app, list(map(str, arguments)), input=input, catch_exceptions=False)


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def test_generate_prints_the_continuation_of_a_prompt(engine):
    assert moeray("generate", engine.folder, "Hi", "--stop", "there", "--stop", "x").stdout == "Hello \n"
    assert engine.prompt == "Hi"


def test_a_bad_line_is_reported_by_number_and_loses_no_other_result(engine, tmp_path):
    lines = [
        b'{"id": 7, "prompt": "a", "max_tokens": 1.0}',
        b'{"prompt": "b"',
        b"",
        b'{"prompt": "c", "temperature": -1}',
        b'{"prompt": "\xe9"}',
        b'{"messages": [{"role": "user", "content": "d"}]}',
        b'{"text": "e"}',
        b'{"prompt_token_ids": [1]}',
    ]
    (tmp_path / "in.jsonl").write_bytes(b"\n".join(lines))
    (tmp_path / "out.jsonl").write_text("old results\n")
    result = moeray("generate", engine.folder, "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")
    written = records((tmp_path / "out.jsonl").read_text())
    texts = {1: "Hello", 2: None, 4: None, 5: None, 6: "Hello there", 7: None, 8: "Hello there"}
    assert {record["line"]: record.get("text") for record in written} == texts
    assert (result.exit_code, written[0]["id"]) == (1, 7)
    for words in ("line 2: it is not JSON", "line 4: temperature", "line 5: it is not UTF-8", "line 7: prompt"):
        assert words in result.stderr


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "é one \r\n\r\n  \r\n{two}\r\n".encode("utf-8-sig")),
        ("a.txt", "é one\r{two}".encode("utf-16")),
        ("a.jsonl", '\n{"prompt": "é one"}\r\n"{two}"\r\n\r\n'.encode("utf-8-sig")),
        ("a", '{"prompt": "é one"}\n{"prompt": "{two}"}'.encode()),
        ("a.json", json.dumps([{"prompt": "é one"}, "{two}"], indent=2).encode()),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(engine, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    result = moeray("generate", engine.folder, "--input", tmp_path / name, "--chat")
    assert [record["prompt"] for record in records(result.stdout)] == ["é one", "{two}"]
    assert engine.prompt == "<|role|>user: {two}<|end|><|role|>assistant:"


def test_a_lines_fields_are_honoured_or_refused(engine, tmp_path):
    folder = shutil.copytree(engine.folder, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    start, ids = tokenizer.token_to_id("<|role|>"), tokenizer.encode("Hello").ids
    tokenizer.post_processor = TemplateProcessing("<|role|> $A", special_tokens=[("<|role|>", start)])
    tokenizer.save(str(folder / "tokenizer.json"))
    lines = [
        {"prompt": "Hello", "return_token_ids": True} | own
        for own in ({}, {"add_special_tokens": False}, {"echo": True})
    ]
    usual, bare, echoed = records(moeray("generate", folder, "-i", "-", input="\n".join(map(json.dumps, lines))).stdout)
    assert (usual["prompt_token_ids"], bare["prompt_token_ids"]) == ([start, *ids], ids)
    assert usual["token_ids"][:-1] == engine.script and "echo" in echoed["error"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_as_people_save_it_reads_like_a_clean_one(engine, tmp_path, encoding):
    (path := tmp_path / "a.jinja").write_bytes("é\r\n{{ messages[0].content }}".encode(encoding))
    moeray("generate", engine.folder, "Hi", "--chat", "--chat-template", path)
    assert engine.prompt == "é\nHi"


def test_generate_will_not_overwrite_its_input(engine, tmp_path):
    (path := tmp_path / "a.txt").write_text("one")
    assert moeray("generate", engine.folder, "-i", path, "-o", path).exit_code == 2
    assert path.read_text() == "one"


@pytest.mark.parametrize("remote", [False, True])
def test_chat_keeps_the_conversation_until_it_is_cleared(engine, server, remote):
    target, engine = (server.url, server.engine) if remote else (engine.folder, engine)
    engine.say("<think>hmm</think>Hello")
    result = moeray("chat", target, "--system", "rule", "--seed", "3", input="one\n/clear\ntwo\n\nthree\n/exit\nfour\n")
    assert (result.stdout, result.stderr.count("hmm"), engine.sampling.seed) == ("Hello\n" * 3, 3, 3)
    assert engine.prompt == (
        "<|role|>system: rule<|end|><|role|>user: two<|end|><|role|>assistant: Hello<|end|>"
        "<|role|>user: three<|end|><|role|>assistant:"
    )


def test_chat_goes_on_after_a_message_that_is_refused(server):
    result = moeray("chat", server.url, input="x" * 5000 + "\nshort\n")
    assert (result.exit_code, result.stdout) == (1, "Hello there\n")
    assert "too long" in result.stderr


@pytest.mark.parametrize("length", [2, 7, 8, 9, 30])
@pytest.mark.parametrize("stride", [1, 3, 7])
def test_overlapping_windows_score_each_token_but_the_first_once(length, stride):
    spans = list(windows(length, 8, stride))
    assert [token for _, first, end in spans for token in range(first, end)] == list(range(1, length))
    assert all(start < first and end - start <= 8 for start, first, end in spans)


def test_perplexity_is_the_exponential_of_the_mean_loss(engine):
    result = moeray("perplexity", engine.folder, "-", "--window", 4, "--json", input="x" * 50 + "\r\n")
    figures = json.loads(result.stdout)
    assert (figures["perplexity"], figures["tokens"], figures["stride"]) == (pytest.approx(math.exp(0.5)), 49, 2)


def test_bench_counts_what_the_server_made_and_draws_it(server, tmp_path):
    server.engine.say("Hello", then="repeat")
    plot = tmp_path / "load.png"
    result = moeray(
        "bench", server.url, "--concurrency", "1,3", "--input-len", 9, "--output-len", 5, "--json", "--plot", plot
    )
    levels = json.loads(result.stdout)["levels"]
    assert [(level["prompt_tokens"], level["output_tokens"]) for level in levels] == [(36, 20), (108, 60)]
    assert 0 < levels[1]["first_token_ms"]["p50"] <= levels[1]["request_ms"]["p99"]
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert "Between tokens, p99" in moeray("bench", server.url, "--concurrency", "1", "--request-rate", 1000).stdout


def test_bench_stops_at_once_with_the_servers_error(server):
    server.engine.say([], then="error")
    with pytest.raises(GenerationError, match="a worker died"):
        moeray("bench", server.url)


@pytest.mark.parametrize("length", [4090, 5000])
def test_bench_refuses_replies_that_the_context_would_cut(server, length):
    with pytest.raises(GenerationError, match="too long"):
        moeray("bench", server.url, "--input-len", length)


def test_chat_reads_a_pipe_and_a_key_as_people_save_them(server):
    def chat(data):
        command = [sys.executable, "-m", "moeray", "chat", server.url, "--api-key", "key\r"]
        return subprocess.run(command, input=data, capture_output=True)

    assert chat("café\r\n".encode("utf-16")).stdout == b"Hello there\n" and "café<" in server.engine.prompt
    assert chat("café\n".encode("latin-1")).stderr == b"Error: the text is not UTF-8; save it as that\n"


def test_flags_that_a_server_would_not_heed_are_refused(server):
    for words in ["chat", server.url, "-q", "Hi"], ["eval", server.url, "-", "--against", server.url]:
        with pytest.raises(RequestError, match="--quantization"):
            moeray(*words, "--quantization", "int4", input="Hello there")


def test_eval_finds_a_wrong_folder_before_it_scores(engine):
    with pytest.raises(StartupError, match="absent is not a folder"):
        moeray("eval", engine.folder, "-", "--against", "./absent", input="Hello there")
    assert not engine.submits


def test_bench_given_a_model_says_to_serve_it(tmp_path):
    result = moeray("bench", tmp_path)
    assert result.exit_code == 2
    assert "not a URL" in " ".join(result.output.replace("│", " ").split())


def test_a_command_that_loads_a_model_refuses_a_url(server):
    with pytest.raises(StartupError, match="is a URL"):
        moeray("generate", server.url, "Hi")


def test_chat_answers_a_call_for_help_itself(server):
    result = moeray("chat", server.url, input="/help\n/image\n")
    assert (result.stdout, result.stderr.count("/clear forgets")) == ("", 2)


def test_a_folder_that_reads_as_a_host_and_port_is_a_model(engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "127.0.0.1:0").symlink_to(engine.folder)
    assert moeray("chat", "127.0.0.1:0", "-q", "Hi").stdout == "Hello there\n"
    result = moeray("eval", engine.folder, "-", "--against", "127.0.0.1:0 --enforce-eager", input="Hello there")
    assert result.exit_code == 0 and "100.0%" in result.stdout
