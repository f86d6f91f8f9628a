"""Runs steps on one rank. Nothing here waits for the GPU."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from moeray.kernels.attention_plan import PlanSize
from moeray.messages import Admission, Sampling, Step, StepResult
from moeray.workers.batch import Batch, lay_out, size_of
from moeray.workers.graphs import Graphs
from moeray.workers.kv import PagedKV
from moeray.workers.layers.decoder import Decoder
from moeray.workers.rows import RowTable, Work
from moeray.workers.transfer import Pending, upload


class Outlet(Protocol):
    """Takes a step's hidden states: the `Sampler`, or the way to the next stage."""

    def admit(self, admission: Admission) -> None: ...

    def sample(self, hidden: Tensor, work: Work) -> Pending[StepResult]: ...


class Runner:
    max_drafts = draft_step_tokens = 0  # as in `Capacity`

    def __init__(self, model: Decoder, kv: PagedKV, table: RowTable, sampler: Outlet) -> None:
        self.model, self.kv, self.table, self.sampler = model, kv, table, sampler
        self.graphs: Graphs | None = None

    @torch.inference_mode()
    def launch(self, step: Step) -> Pending[StepResult]:
        for admission in step.admissions:
            self.admit(admission)
        self.kv.grant(step.grants)
        work = self.table.advance(step)
        pending = self.sampler.sample(self.forward(work), work)
        self.kv.copy_states(step.snapshots)
        return pending

    def admit(self, admission: Admission) -> None:
        self.table.admit(admission)
        self.kv.admit(admission)
        self.sampler.admit(admission)
        for feed in self.model.feeds:
            feed.admit(admission)

    def forward(self, work: Work) -> Tensor:
        """The hidden state of each of the step's tokens, and then of any padding."""
        size = size_of(work)
        if self.graphs and (padded := self.graphs.fitting(size)):
            return self.graphs.replay(padded, self.lay_out(work, padded))
        return self.run_eagerly(self.model, work, size, fixed_shape=not size.chunks)

    def lay_out(self, work: Work, size: PlanSize) -> list[np.ndarray]:
        return lay_out(work, size, self.table, self.kv, self.model.feeds)

    def run_eagerly(self, model: Decoder, work: Work, size: PlanSize, fixed_shape: bool) -> Tensor:
        tensors = upload(self.kv.platform.device, *self.lay_out(work, size))
        return self.run_model(model, tensors, fixed_shape)

    def run_model(self, model: Decoder, tensors: list[Tensor], fixed_shape: bool = True) -> Tensor:
        batch = Batch.of(tensors, self.table, self.kv, model.feeds, fixed_shape)
        return model(self.inputs(batch), batch)

    def inputs(self, batch: Batch) -> Tensor:
        return batch.token_ids()

    @property
    def max_singles(self) -> int:
        return max(len(self.table.tokens), self.draft_step_tokens)

    def run_other_passes(self, capture: bool = False) -> None:
        """For the warm-up: runs whatever it has beside the model, at each size, on padding."""

    def rehearse(self, sampling: Sampling) -> None:
        """For the warm-up: does the costliest work that the largest plain step leaves out."""
        for feed in self.model.feeds:
            feed.rehearse()
