"""Runs steps with drafts: one graph proposes them, and the model's own graph computes them like any other tokens.

The host lays out a step as if no draft in flight had been accepted. Each graph first moves its tokens to their true
positions. Nothing is ever rolled back: a rejected draft's position is simply computed again.
"""

import numpy as np
from torch import Tensor

from moeray.config import EngineConfig
from moeray.kernels.attention_plan import PlanSize
from moeray.messages import Admission, Sampling, Step, draft_lengths
from moeray.workers.batch import Batch, lay_out
from moeray.workers.drafting.drafter import Drafter, Picker, move_on
from moeray.workers.drafting.verifier import Verifier, read_later
from moeray.workers.feeds import Feed
from moeray.workers.graphs import Graphs, ladder
from moeray.workers.layers.decoder import Decoder
from moeray.workers.layers.shard import Shard
from moeray.workers.rows import NO_WORK, RowTable, Work
from moeray.workers.runner import Runner
from moeray.workers.transfer import upload

STEP_TOKENS = 256  # the most with drafts: each needs a row of logits


class DraftingRunner(Runner):
    sampler: Verifier

    def __init__(self, config: EngineConfig, model: Decoder, shard: Shard, table: RowTable, drafter: Drafter) -> None:
        super().__init__(model, shard.kv, table, Verifier(config, model, table))
        self.drafter, self.accepted, self.max_drafts = drafter, self.sampler.accepted, shard.max_drafts
        self.feeds = [*drafter.feeds, self.accepted]
        model.feeds.append(self.accepted)
        rows = len(table.tokens)
        self.draft_step_tokens = min(rows * (1 + self.max_drafts), shard.max_tokens // 2, STEP_TOKENS)
        self.sizes = {  # by the number of drafts: the numbers of streams that a proposal is padded to
            count: ladder(min(rows, self.draft_step_tokens // (1 + count)), 32)
            for count in draft_lengths(self.max_drafts)
        }
        self.proposals: Graphs | None = None

    def admit(self, admission: Admission) -> None:
        super().admit(admission)
        self.drafter.admit(admission)

    def forward(self, work: Work) -> Tensor:
        self.sampler.read_drafts = dict
        if work.drafted:
            self._propose(work, *work.drafted)
        return super().forward(work)

    def run_model(self, model: Decoder, tensors: list[Tensor], fixed_shape: bool = True) -> Tensor:
        batch = self._true_batch(tensors, model.feeds, fixed_shape)
        hidden = model(batch.token_ids(), batch)
        self.drafter.observe(hidden, batch)
        return hidden

    def run_other_passes(self, capture: bool = False) -> None:
        self.proposals = None
        graphs = Graphs([], self.table.tokens.new_empty(self.draft_step_tokens)) if capture else None
        for count, sizes in reversed(self.sizes.items()):
            for streams in reversed(sizes):
                arrays = self._arrays(NO_WORK, streams, count)
                self._run_drafter(upload(self.kv.platform.device, *arrays))
                if graphs:
                    graphs.capture(PlanSize(streams * count, streams, 0), arrays, self._run_drafter)
        self.proposals = graphs

    def rehearse(self, sampling: Sampling) -> None:
        super().rehearse(sampling)
        for count, (*_, streams) in self.sizes.items():
            rows = list(range(streams))
            admissions = [Admission(row, [0, 0], 1, 1, sampling) for row in rows]
            self.launch(Step(rows, [1 + count] * streams, admissions, drafts=count, drafted=streams)).result()

    def _propose(self, work: Work, most: int, count: int) -> None:
        """Puts the drafts in the row table. A group that has none still serves the others' experts."""
        streams, own = next(size for size in self.sizes[count] if size >= most), np.flatnonzero(work.drafts)
        rows, ones = work.rows[own], np.ones_like(own)
        arrays = self._arrays(Work(rows, ones, work.lengths[own] - count - 1, ones > 0), streams, count)
        if self.proposals:
            drafts = self.proposals.replay(PlanSize(streams * count, streams, 0), arrays)
        else:
            drafts = self._run_drafter(upload(self.kv.platform.device, *arrays))
        self.sampler.read_drafts = read_later(rows, drafts.view(count, streams))

    def _arrays(self, work: Work, streams: int, count: int) -> list[np.ndarray]:
        """`work` has each stream's token before its anchor. Padding's drafts go to a column that is never read."""
        places = np.full((count, streams), self.table.tokens.shape[1] - 1)
        keys, temperatures, own = np.zeros_like(places), np.zeros(places.shape, np.float32), slice(len(work.rows))
        lengths = work.lengths + 1 + np.arange(count)[:, None]
        places[:, own], keys[:, own] = self.sampler.unlocated(work.rows, lengths)
        temperatures[:, own] = self.sampler.settings[work.rows, 0]
        batch = lay_out(work, PlanSize(streams, streams, 0), self.table, self.kv, self.feeds)
        return [places, keys, temperatures, *batch]

    def _run_drafter(self, tensors: list[Tensor]) -> Tensor:
        (places, keys, temperatures), batch = tensors[:3], self._true_batch(tensors[3:], self.feeds, True)
        self.sampler.locate(places, keys)
        drafts = self.drafter.propose(batch, len(places), Picker(temperatures, keys)).flatten()
        batch.tokens.index_copy_(0, places.flatten(), drafts)
        return drafts

    def _true_batch(self, tensors: list[Tensor], feeds: list[Feed], fixed_shape: bool) -> Batch:
        batch = Batch.of(tensors, self.table, self.kv, feeds, fixed_shape)
        move_on(batch, self.kv.page_size, batch.fed[self.accepted], self.accepted.on_device)
        return batch
