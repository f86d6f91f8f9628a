"""Which drafter an engine gets."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from moeray.config import EngineConfig
from moeray.errors import StartupError
from moeray.workers.checkpoint import ModelConfig
from moeray.workers.drafting.dflash import DFlash, DraftCheckpoint
from moeray.workers.drafting.drafter import Drafter, OwnDrafter
from moeray.workers.drafting.ngram import Ngram
from moeray.workers.layers.decoder import Decoder
from moeray.workers.layers.shard import Shard

NGRAM_DRAFTS, MOST_DRAFTS = 7, 15


class Choice(NamedTuple):
    drafts: int = 0  # the most in a step
    build: Callable[[Shard, ModelConfig, Decoder], Drafter | None] = lambda shard, config, model: None


def choose_drafter(
    config: EngineConfig, model: ModelConfig, own: OwnDrafter | None, stored: dict | None, room: int
) -> Choice:
    """`stored` has the checkpoint's tensors, if they are known. A step has `room` for so many drafts of one stream."""
    asked, limit = config.speculation, MOST_DRAFTS
    if asked.method == "none":
        return Choice()
    if asked.method == "ngram":
        lengths = range(asked.prompt_lookup_min, asked.prompt_lookup_max + 1)
        choice = Choice(NGRAM_DRAFTS, lambda *_: Ngram(lengths))
    elif asked.model:
        source = DraftCheckpoint(asked.model, asked.revision)
        limit = min(source.settings.block_size - 1, MOST_DRAFTS)
        choice = Choice(limit, functools.partial(DFlash, source))
    else:
        prefix = own.prefix(model) if own and asked.method in (None, own.method) else None
        if not (own and prefix and (stored is None or any(name.startswith(prefix) for name in stored))):
            if config.speculative_config:
                raise StartupError(
                    f"the checkpoint holds no {asked.method or 'drafting'} head; in --speculative-config, use the "
                    'method "ngram", which suits any model'
                )
            return Choice()
        choice = Choice(own.drafts, functools.partial(_build_own, own, prefix))
    drafts = asked.num_speculative_tokens or choice.drafts
    if not 0 < drafts <= limit:
        raise StartupError(f"this drafter gives at most {limit} tokens; lower num_speculative_tokens")
    if room < 1 and config.speculative_config:
        raise StartupError("a step has no room for drafts; raise --max-num-batched-tokens and --max-model-len to 4")
    return choice._replace(drafts=min(drafts, room)) if room > 0 else Choice()


def _build_own(own: OwnDrafter, prefix: str, shard: Shard, config: ModelConfig, model: Decoder) -> Drafter:
    shard.weights.elsewhere = tuple(other for other in shard.weights.elsewhere if other != prefix)
    return own.build(shard, config, model)
