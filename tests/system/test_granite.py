"""A real mixture of experts, through the real server, against transformers."""

import gc
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from moeray.hub import SMALL_FILES, model_folder
from tests.servers import GRANITE, Server
from tests.system.calls import complete

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

NEW_TOKENS = 32
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "Explain why the sky is blue in simple terms.",
    "1, 1, 2, 3, 5, 8,",
    "Es war einmal ein kleines Mädchen, das",
    "SELECT name FROM users WHERE",
    "東京は日本の",
    "A mixture-of-experts model sends each token to a few of its many feed-forward networks. " * 5 + "In short,",
]


@pytest.fixture(scope="module")
def granite():
    return model_folder(GRANITE, None, [*SMALL_FILES, "*.safetensors"])


@pytest.fixture(scope="module")
def reference(granite):
    """transformers' greedy tokens for each prompt."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(granite, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(granite, dtype=torch.float32)
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    output = model.generate(**batch, do_sample=False, max_new_tokens=NEW_TOKENS, eos_token_id=None)
    del model
    gc.collect()
    return output[:, -NEW_TOKENS:].tolist()


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param([], id="one rank"),
        pytest.param(["--tensor-parallel-size", "2"], id="tensor parallel"),
        pytest.param(["--tensor-parallel-size", "2", "--enable-expert-parallel"], id="expert parallel"),
    ],
)
def test_granite_gives_the_greedy_tokens_of_transformers(granite, reference, flags):
    with Server(granite, "--dtype", "float32", "--device", "cpu", "--max-model-len", "1024", *flags) as server:

        def tokens(prompt):
            fields = {"prompt": prompt, "max_tokens": NEW_TOKENS, "logprobs": 0, "return_tokens_as_token_ids": True}
            [choice] = complete(server.url, server.model, **fields)["choices"]
            return [int(token.removeprefix("token_id:")) for token in choice["logprobs"]["tokens"]]

        with ThreadPoolExecutor(len(PROMPTS)) as pool:
            assert list(pool.map(tokens, PROMPTS)) == reference

        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        question = [{"role": "user", "content": "What is the capital of France?"}]
        stream = client.chat.completions.create(
            model=server.model, messages=question, temperature=0, max_tokens=12, stream=True
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices)
