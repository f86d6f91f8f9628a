"""The one place where the coordinating code names the workers. The import brings in torch, so it is put off."""

from typing import TYPE_CHECKING

from moeray.config import EngineConfig

if TYPE_CHECKING:
    from moeray.workers.worker import Worker


def create_worker(config: EngineConfig, rank: int) -> "Worker":
    from moeray.workers.worker import Worker

    return Worker(config, rank)
