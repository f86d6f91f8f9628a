"""Runs steps on one stage of several. Hidden states go forward, and the last stage returns its tokens to the first.

Transfers run beside the computation, and on a GPU the host waits for none. A group that has no tokens sends nothing.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from moeray.config import EngineConfig
from moeray.messages import Admission, StepResult
from moeray.workers.batch import Batch
from moeray.workers.collectives.mesh import Mesh
from moeray.workers.kv import PagedKV
from moeray.workers.layers.decoder import Decoder
from moeray.workers.rows import RowTable, Work
from moeray.workers.runner import Runner
from moeray.workers.sampling.sampler import Sampler
from moeray.workers.transfer import Pending, upload

NOTHING = -1


def stage_runner(config: EngineConfig, mesh: Mesh, model: Decoder, kv: PagedKV, table: RowTable, tokens: int) -> Runner:
    """The runner for this rank's stage, for steps of up to `tokens`."""
    if mesh.is_first:
        return FirstStage(model, kv, table, TokenWait(mesh, table))
    outlet = TokenReturn(config, model, table, mesh) if mesh.is_last else Onward(mesh)
    return LaterStage(model, kv, table, outlet, mesh, tokens)


class Onward:
    """Stands where the last stage has its sampler. A group's ranks each send a part: the link may be slow."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh

    def admit(self, admission: Admission) -> None:
        pass

    def sample(self, hidden: Tensor, work: Work) -> Pending[StepResult]:
        if tokens := int(work.counts.sum()):
            group, flat = self.mesh.tensor, hidden[:tokens].flatten()
            # `pad` makes a copy, which the next replay of a graph cannot overwrite.
            self.mesh.outward.send(pad(flat, (0, -len(flat) % group.size)).view(group.size, -1)[group.rank])
        return Pending(hidden.device, lambda: StepResult({}))


class Returning(NamedTuple):
    step: int
    rows: np.ndarray
    positions: np.ndarray
    take: Callable[[], Tensor]


class TokenWait(Onward):
    """On the first stage. A step waits only for the tokens of its own rows, so it runs while later stages do."""

    def __init__(self, mesh: Mesh, table: RowTable) -> None:
        super().__init__(mesh)
        self.table, self.step = table, 0
        self.owed = np.full(len(table.tokens), NOTHING)  # for each row, the last step that drew for its sequence
        self.returning = deque[Returning]()

    def admit(self, admission: Admission) -> None:
        self.owed[admission.row] = NOTHING

    def sample(self, hidden: Tensor, work: Work) -> Pending[StepResult]:
        pending, rows = super().sample(hidden, work), work.rows[work.draws]
        if len(rows):
            self.owed[rows] = self.step
            take = self.mesh.inward.receive(len(rows), torch.int32)
            self.returning.append(Returning(self.step, rows, work.lengths[work.draws], take))
        self.step += 1
        return pending

    def store(self, work: Work) -> None:
        """Puts in the row table the tokens that `work` needs, and those of steps that are no longer in flight."""
        needed = self.owed[work.rows].max(initial=self.step - self.mesh.stages - 1)
        while self.returning and self.returning[0].step <= needed:
            step, rows, positions, take = self.returning.popleft()
            spare = self.table.tokens.shape[1] - 1  # is never read, and takes a token whose row has a new sequence
            places = self.table.places(rows, np.where(self.owed[rows] == step, positions, spare))
            self.table.tokens.view(-1).index_copy_(0, upload(self.table.tokens.device, places)[0], take())


class TokenReturn(Sampler):
    def __init__(self, config: EngineConfig, model: Decoder, table: RowTable, mesh: Mesh) -> None:
        super().__init__(config, model, table)
        self.mesh = mesh

    def sample(self, hidden: Tensor, work: Work) -> Pending[StepResult]:
        pending = super().sample(hidden, work)
        if work.draws.any():
            places = self.table.places(work.rows, work.lengths)[work.draws]
            self.mesh.outward.send(self.table.tokens.view(-1).index_select(0, *upload(hidden.device, places)))
        return pending


class FirstStage(Runner):
    sampler: TokenWait

    def forward(self, work: Work) -> Tensor:
        self.sampler.store(work)
        return super().forward(work)


class LaterStage(Runner):
    def __init__(
        self, model: Decoder, kv: PagedKV, table: RowTable, outlet: Onward | TokenReturn, mesh: Mesh, tokens: int
    ) -> None:
        super().__init__(model, kv, table, outlet)
        self.mesh = mesh
        self.incoming = model.embedding.new_zeros(tokens, model.embedding.shape[1])  # graphs hold its address

    def forward(self, work: Work) -> Tensor:
        flat, group = self.incoming[: int(work.counts.sum())].view(-1), self.mesh.tensor
        if len(flat):
            take = self.mesh.inward.receive(-(-len(flat) // group.size), flat.dtype)
            flat.copy_(group.all_gather(take()).view(-1)[: len(flat)])
        return super().forward(work)

    def inputs(self, batch: Batch) -> Tensor:
        return self.incoming[: len(batch.places)]
