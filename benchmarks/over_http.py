"""Usage: python -m benchmarks.over_http URL [WORKLOAD...]

Runs workloads as streamed completions against a server that was started with the settings in `workloads.py`. It also
reports what an idle server adds to the first token: the wait for it, less the time that the engine's step took.
"""

import asyncio
import json
import statistics
import sys
import time
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.workloads import Workloads


def request_for(prompt: list[int], output: int) -> dict[str, Any]:
    fields = {"temperature": 0, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    return {"prompt": prompt, "max_tokens": output, **fields}


async def stream_all(url: str, prompts: list[list[int]], outputs: list[int]) -> list[int]:
    async def stream(prompt: list[int], output: int) -> int:
        async with session.post("/v1/completions", json=request_for(prompt, output)) as response:
            events = (await response.read()).strip().split(b"\n\n")
        return json.loads(events[-2].removeprefix(b"data: "))["usage"]["completion_tokens"]

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as session:
        return await asyncio.gather(*map(stream, prompts, outputs))


async def first_token_overhead(url: str) -> float:
    async def engine_seconds() -> float:
        async with session.get("/metrics") as response:
            samples = [s for family in text_string_to_metric_families(await response.text()) for s in family.samples]
        return next(sample.value for sample in samples if "step_seconds" in sample.name)

    overheads = []
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        for _ in range(21):
            before, start = await engine_seconds(), time.perf_counter()
            async with session.post("/v1/completions", json=request_for(list(range(100, 116)), 1)) as response:
                await response.content.readline()
                waited = time.perf_counter() - start
                await response.read()
            overheads.append(waited - (await engine_seconds() - before))
    return statistics.median(overheads)


def main(url: str, *names: str) -> None:
    print(json.dumps({"first_token_overhead_ms": round(1000 * asyncio.run(first_token_overhead(url)), 1)}), flush=True)
    workloads = Workloads(lambda prompts, outputs: asyncio.run(stream_all(url, prompts, outputs)), repeats=3)
    for name in names or ("decode_1", "mixed_256"):
        print(json.dumps({"workload": name, "tokens/s": round(workloads.tokens_a_second(name), 1)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
