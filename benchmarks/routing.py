"""Usage: python -m benchmarks.routing [--engines N] [--routers N] [--conversations N] [--seed N]

Runs the same conversations through several engines, and through one engine with all of their rows and pages, on a tiny
checkpoint. Each turn opens a new connection, so it reaches any router, and is sent as soon as the last has ended.
It prints the prompt tokens that each found cached, and exits with 1 if the several found under 90% of the one's.
"""

import argparse
import asyncio
import random
import sys
import tempfile

import aiohttp

from tests.servers import Server

AT_ONCE, TURNS, REPLY_TOKENS = 32, 6, 24
ROWS, PAGES = 64, 2048  # of all engines together; the pages hold about a third of what passes through
SYSTEM_PROMPTS, SYSTEM_TOKENS = 3, 64


async def converse(url: str, conversations: int, seed: int) -> tuple[int, int]:
    """The prompt tokens that were cached, and all of them."""
    numbers, usages = iter(range(conversations)), []

    def words(chance: random.Random, count: int) -> list[int]:
        return [chance.randrange(3, 256) for _ in range(count)]

    async def user() -> None:
        for number in numbers:
            chance = random.Random(f"{seed} {number}")
            history = words(random.Random(chance.randrange(SYSTEM_PROMPTS)), SYSTEM_TOKENS)
            for _ in range(TURNS):
                history += words(chance, chance.randint(10, 150))
                body = {"prompt": history, "max_tokens": REPLY_TOKENS, "ignore_eos": True, "return_token_ids": True}
                async with session.post("/v1/completions", json=body | {"seed": number}) as response:
                    reply = await response.json()
                history += reply["choices"][0]["token_ids"]
                usages.append(reply["usage"])

    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(url, connector=connector, raise_for_status=True) as session:
        await asyncio.gather(*(user() for _ in range(AT_ONCE)))
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return cached, sum(usage["prompt_tokens"] for usage in usages)


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--engines", type=int, default=4)
    parser.add_argument("--routers", type=int, default=2)
    parser.add_argument("--conversations", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    from tests.tiny_models import save_tiny

    hits = []
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny("qwen3_moe", folder)
        flags = ("--device", "cpu", "--block-size", 16, "--hf-overrides", '{"max_position_embeddings": 2048}')
        for engines, routers in ((1, 1), (options.engines, options.routers)):
            sizes = ("--max-num-seqs", ROWS // engines, "--num-gpu-blocks-override", PAGES // engines)
            with Server(model, *flags, *sizes, "--num-engines", engines, "--num-routers", routers) as server:
                cached, total = asyncio.run(converse(server.url, options.conversations, options.seed))
            print(
                f"{engines} engines, {routers} routers: {cached:,} of {total:,} prompt tokens were cached", flush=True
            )
            hits.append(cached)
    print(f"Routing reaches {hits[1] / hits[0]:.1%} of one engine's hits.")
    return int(hits[1] < 0.9 * hits[0])


if __name__ == "__main__":
    sys.exit(main())
