"""What a model's file gives the rest of the worker, under the name `FAMILY`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from moeray.workers.checkpoint import ModelConfig
from moeray.workers.drafting.drafter import OwnDrafter
from moeray.workers.layers.decoder import Decoder
from moeray.workers.layers.shard import Shard


class Family(NamedTuple):
    build: Callable[[Shard, ModelConfig], Decoder]
    drafter: OwnDrafter | None = None
    parse: Callable[[dict[str, Any]], ModelConfig] | None = None  # config.json, in place of transformers' class
    least_page_size: Callable[[ModelConfig], int] = lambda config: 1
