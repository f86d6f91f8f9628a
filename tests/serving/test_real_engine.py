"""What needs a real engine but no sense from its model."""

import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, seed, settings
from typer.testing import CliRunner

from moeray.serving.cli import app
from tests.servers import Server, wait_for
from tests.serving.bad_requests import bad_requests
from tests.serving.scripted import Clients, open_request
from tests.system.calls import metric

EXAMPLES = Path(__file__).parents[2] / "examples"
LENGTHS = ("max_tokens", "max_output_tokens")  # left alone, or replies would run to the end of the context


@pytest.fixture(scope="module")
def clients(chat_moe):
    with Server(chat_moe, "--dtype", "float32", "--max-num-seqs", "32") as server:
        yield Clients(server.url)


def test_generated_bad_requests_get_no_5xx_and_harm_no_running_stream(clients):
    steady = {"prompt": "Hello", "max_tokens": 200, "temperature": 0, "ignore_eos": True, "return_token_ids": True}

    @seed(9)
    @settings(max_examples=300, deadline=None, database=None)
    @given(bad_requests(keep=LENGTHS))
    def send(request):
        route, body = request
        response = clients.http.post(route, content=json.dumps(body))
        assert response.status_code in (200, 400, 404), response.text
        assert "server_error" not in response.text and "api_error" not in response.text

    def tokens():
        return clients.http.post("/v1/completions", json=steady).json()["choices"][0]["token_ids"]

    with ThreadPoolExecutor() as pool:
        meanwhile = pool.submit(tokens)
        send()
        assert meanwhile.result() == tokens()
        chosen = clients.http.post("/v1/completions", json={"prompt": "a", "guided_choice": ["yes"]})
        assert chosen.json()["choices"][0]["text"] == "yes"  # above, a 400 for every grammar would pass
        assert clients.http.get("/health").status_code == 200


def test_a_salt_keeps_a_prefix_from_other_tenants(clients):
    def cached(salt):
        body = {"prompt": list(range(100, 170)), "cache_salt": salt, "max_tokens": 1}
        return clients.http.post("/v1/completions", json=body).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached("a"), cached("b"), cached("a")] == [0, 0, 64]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_work_whether_queued_or_running(clients, stream):
    def sequences():
        return [metric(clients, f"vllm:num_requests_{state}") for state in ("running", "waiting")]

    before = metric(clients, "moeray:steps_total")
    fields = {"n": 128, "max_tokens": 2000, "ignore_eos": True, "stream": stream}
    with open_request(clients, "/v1/completions", fields):
        wait_for(lambda: all(sequences()))
    wait_for(lambda: not any(sequences()))
    assert metric(clients, "vllm:kv_cache_usage_perc") == 0
    assert metric(clients, "moeray:steps_total") - before < 2000


def test_perplexity_equals_that_of_transformers(chat_moe):
    import torch
    from tokenizers import Tokenizer
    from transformers import AutoModelForCausalLM

    text = "Hello there, the weather in Paris is sunny.\n" * 4 + "The quick brown fox."
    ids = torch.tensor([Tokenizer.from_file(str(chat_moe / "tokenizer.json")).encode(text).ids])
    model, losses, scored = AutoModelForCausalLM.from_pretrained(chat_moe), [], 1
    for start in range(0, ids.shape[1] - 16, 16):
        window = ids[:, start : start + 32]
        each = torch.nn.functional.cross_entropy(model(window).logits[0, :-1], window[0, 1:], reduction="none")
        losses += each[scored - start - 1 :].tolist()
        scored = start + window.shape[1]

    arguments = ["perplexity", str(chat_moe), "-", "--window", "32", "--stride", "16", "--dtype", "float32", "--json"]
    figures = json.loads(CliRunner().invoke(app, arguments, input=text, catch_exceptions=False).stdout)
    assert figures["tokens"] == len(losses) == ids.shape[1] - 1
    assert figures["perplexity"] == pytest.approx(math.exp(sum(losses) / len(losses)), rel=1e-4)


@pytest.mark.parametrize(("name", "words"), [("generate.py", b"'1, 2, 3,' -> "), ("structured_output.py", b"'age': ")])
@pytest.mark.slow
def test_the_python_examples_run(chat_moe, name, words):
    assert words in subprocess.check_output([sys.executable, EXAMPLES / name, chat_moe])
