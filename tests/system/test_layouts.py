"""The layouts of tests/workers/test_layouts.py, once through the real server."""

import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch

from tests.servers import Server, wait_for
from tests.tiny_models import save_tiny
from tests.workers.steps import logits_by_transformers

LAYOUT = ("-pp", 2, "-dp", 2, "--enable-expert-parallel", "--enable-eplb")
BALANCING = ("--eplb-config", '{"num_redundant_experts": 2, "step_interval": 4}')


@pytest.mark.slow
def test_a_server_with_stages_groups_and_rebalancing_matches_transformers(tmp_path):
    folder, prompts = save_tiny("qwen2_moe", tmp_path), [list(range(5, 5 + length)) for length in (70, 1, 9, 30, 4)]
    with Server(folder, "--device", "cpu", "--max-num-batched-tokens", 32, *LAYOUT, *BALANCING) as server:

        def complete(prompt):
            body = {"prompt": prompt, "max_tokens": 24, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
            return httpx.post(f"{server.url}/v1/completions", json=body, timeout=300).json()["choices"][0]

        with ThreadPoolExecutor(len(prompts)) as threads:
            choices = list(threads.map(complete, prompts))
        wait_for(lambda: re.search(r"rebalances_total\S* [1-9]", httpx.get(f"{server.url}/metrics").text))

    for prompt, choice in zip(prompts, choices, strict=True):
        logprobs = logits_by_transformers(folder, [prompt + choice["token_ids"]])[len(prompt) - 1 : -1].log_softmax(-1)
        expected = logprobs[torch.arange(24), choice["token_ids"]].tolist()
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=3e-4)
