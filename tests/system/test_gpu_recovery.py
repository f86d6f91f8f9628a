"""On a GPU: a rank dies inside NCCL and CUDA graphs, and its streams go on. Run it with -s to see the pause."""

import itertools
import time

import openai

from tests.devices import needs_gpu
from tests.servers import Server

pytestmark = needs_gpu

FLAGS = [
    "--data-parallel-size", 2, "--enable-expert-parallel", "--gpus-per-rank", 0.5, "--deterministic",
    "--num-gpu-blocks-override", 64, "--max-num-seqs", 2, "--max-num-batched-tokens", 16,
]  # fmt: skip


def stream(server, interrupt=lambda: None):
    """Each choice's logprobs, and the longest gap between events."""
    client, logprobs, times = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none"), {0: [], 1: []}, []
    fields = {"n": 2, "seed": 1, "max_tokens": 60, "logprobs": 0, "stream": True, "extra_body": {"ignore_eos": True}}
    for event in client.completions.create(model=server.model, prompt="Hello", **fields):
        times.append(time.monotonic())
        if len(times) == 10:
            interrupt()
        for choice in event.choices:
            if choice.logprobs:
                logprobs[choice.index] += zip(choice.logprobs.tokens, choice.logprobs.token_logprobs, strict=True)
    return logprobs, max(after - before for before, after in itertools.pairwise(times))


def test_streams_outlive_a_killed_rank_bit_for_bit(tiny_moe):
    with Server(tiny_moe, *FLAGS) as server:
        expected, rank = stream(server)[0], server.processes("ray::WorkerActor")[-1]
        actual, pause = stream(server, rank.kill)
        print(f"\nthe pause was {pause:.1f} s")
        assert actual == expected and len(actual[1]) == 60
        server.wait_for_output("has recovered")
