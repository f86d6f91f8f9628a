"""Rebalances a stage's experts while it serves. Its ranks count the same steps, so they act together unasked."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch

from moeray.config import Balancing, EngineConfig
from moeray.errors import StartupError
from moeray.messages import Step
from moeray.workers.balancing.load import CountedLoad, KnownLoad
from moeray.workers.balancing.moves import move_experts
from moeray.workers.balancing.plan import improved
from moeray.workers.collectives.group import smallest
from moeray.workers.collectives.mesh import Mesh
from moeray.workers.layers.moe import MoE
from moeray.workers.layers.shard import Shard
from moeray.workers.layers.slots import EMPTY
from moeray.workers.transfer import Pending


def check_balancing(shard: Shard, device: torch.device) -> None:
    """All ranks call it once the model is built: one stage may have experts, and another none."""
    if shard.config.enable_eplb and smallest(shard.mesh.world, not shard.mixtures, device):
        raise StartupError("the model has no experts to balance; leave out --enable-eplb")


def follow_load(config: EngineConfig, mesh: Mesh, layers: list[MoE]) -> KnownLoad | CountedLoad:
    if not layers or not layers[0].dispatches:
        return KnownLoad(mesh.world.rank, layers)
    if config.balancing:
        return Balancer(mesh, layers, config.balancing)
    return CountedLoad(mesh.world.rank, layers)


class Balancer(CountedLoad):
    def __init__(self, mesh: Mesh, layers: list[MoE], settings: Balancing) -> None:
        super().__init__(mesh.world.rank, layers)
        self.mesh, self.layers, self.settings = mesh, layers, settings
        self.course = self._course()

    @torch.inference_mode()
    def follow(self, step: Step) -> None:
        super().follow(step)
        next(self.course)

    def _course(self) -> Iterator[None]:
        """It yields to let a step run."""
        window = min(self.settings.window_size, self.settings.step_interval)
        while True:
            yield from itertools.repeat(None, self.settings.step_interval - window)
            before = torch.stack(self.loads)
            yield from itertools.repeat(None, window)
            counted = self.mesh.stage.all_gather(torch.stack(self.loads) - before).to("cpu", non_blocking=True)
            copied = Pending(before.device, counted.numpy)
            yield from itertools.repeat(None, self.mesh.stages + 2)  # more than are in flight, so nothing waits
            moved = False
            for layer, by_slot in zip(self.layers, copied.result().swapaxes(0, 1), strict=True):
                moved |= self._rebalance(layer, by_slot)
                yield  # a layer at a time, so that streams are slowed and not stopped
            self.rebalances += moved

    def _rebalance(self, layer: MoE, by_slot: np.ndarray) -> bool:
        table, loads = layer.slots.table, np.zeros(layer.slots.experts, np.int64)
        np.add.at(loads, table[table != EMPTY], by_slot[table != EMPTY])
        if (better := improved(table, loads)) is not None:
            move_experts(layer, better, self.mesh.stage)
        return better is not None
