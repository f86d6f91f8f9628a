"""Runs steps on one rank. Nothing here waits for the GPU."""

from typing import Protocol

import torch
from torch import Tensor

from moeray.kernels.attention_plan import PlanSize
from moeray.messages import Admission, Step
from moeray.workers.batch import Batch, lay_out, size_of
from moeray.workers.graphs import Graphs
from moeray.workers.kv import PagedKV
from moeray.workers.layers.decoder import Decoder
from moeray.workers.rows import RowTable, Work
from moeray.workers.sampling.pending import PendingStep
from moeray.workers.transfer import upload


class Outlet(Protocol):
    """Takes a step's hidden states: the `Sampler`, or the way to the next stage."""

    def admit(self, admission: Admission) -> None: ...

    def sample(self, hidden: Tensor, work: Work) -> PendingStep: ...


class Runner:
    def __init__(self, model: Decoder, kv: PagedKV, table: RowTable, sampler: Outlet) -> None:
        self.model, self.kv, self.table, self.sampler = model, kv, table, sampler
        self.graphs: Graphs | None = None

    @torch.inference_mode()
    def launch(self, step: Step) -> PendingStep:
        for admission in step.admissions:
            self.table.admit(admission)
            self.sampler.admit(admission)
        self.kv.grant(step.grants)
        work = self.table.advance(step)
        return self.sampler.sample(self.forward(work), work)

    def forward(self, work: Work) -> Tensor:
        """The hidden state of each of the step's tokens, and then of any padding."""
        size = size_of(work)
        if self.graphs and (padded := self.graphs.fitting(size)):
            return self.graphs.replay(padded, lay_out(work, padded, self.table, self.kv))
        return self.run_eagerly(self.model, work, size, fixed_shape=not size.chunks)

    def run_eagerly(self, model: Decoder, work: Work, size: PlanSize, fixed_shape: bool) -> Tensor:
        tensors = upload(self.kv.platform.device, *lay_out(work, size, self.table, self.kv))
        return self.run_model(model, tensors, fixed_shape)

    def run_model(self, model: Decoder, tensors: list[Tensor], fixed_shape: bool = True) -> Tensor:
        batch = Batch.of(tensors, self.kv, fixed_shape)
        return model(self.inputs(batch), batch)

    def inputs(self, batch: Batch) -> Tensor:
        return self.table.tokens.view(-1).index_select(0, batch.places)
