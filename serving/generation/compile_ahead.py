"""Keeps a slow grammar from holding up a step: its request waits here until the workers have compiled it."""

import asyncio

from moeray.cluster.client import EngineClient
from moeray.messages import GRAMMAR_PENDING, Sampling
from moeray.serving.generation.model import PreparedPrompt

_QUICK_SECONDS = 0.005  # about one step, behind whose forward pass a quicker compile is hidden
_FIRST = -(2**31)  # a probe costs one token; behind the queue, its request would wait out that queue for each probe


async def compile_ahead(engine: EngineClient, prompts: list[PreparedPrompt]) -> None:
    slow = {prompt.sampling.grammar: prompt for prompt in prompts if prompt.compile_seconds > _QUICK_SECONDS}
    for grammar, prompt in slow.items():
        while await _is_pending_anywhere(engine, grammar):
            await asyncio.sleep(prompt.compile_seconds / 3)


async def _is_pending_anywhere(engine: EngineClient, grammar: str | None) -> bool:
    """Every engine compiles it, as the request may go to any."""
    sampling = Sampling(max_tokens=1, grammar=grammar, compile_only=True)
    names: list[str | None] = [view.name for view in engine.views() if view.ready]
    probes = [engine.submit([0], sampling, priority=_FIRST, engine=name) for name in names or [None]]
    try:
        return GRAMMAR_PENDING in [(await anext(probe))[-1].error for probe in probes]
    finally:
        for probe in probes:
            probe.cancel()
