"""The tokens of the running sequences, one row each, kept on the device."""

from typing import NamedTuple

import numpy as np
import torch

from moeray.kernels.attention_plan import PlanSize, enumerate_runs
from moeray.messages import Admission, Step
from moeray.workers.transfer import upload


class Work(NamedTuple):
    """A step as arrays: `rows[i]` computes `counts[i]` tokens, and then has `lengths[i]` computed.

    With a drafter, a stream's length leaves out the accepted drafts that the host has not yet seen.
    """

    rows: np.ndarray
    counts: np.ndarray
    lengths: np.ndarray
    draws: np.ndarray  # whether it has reached its last known token
    padded: PlanSize | None = None  # the size that all groups share
    drafts: np.ndarray | int = 0  # how many of a row's tokens are drafts
    drafted: tuple[int, int] | None = None  # the most rows with drafts that any group has, and how many each has

    @property
    def firsts(self) -> np.ndarray:
        """Where each row's tokens start among the step's."""
        return np.cumsum(self.counts) - self.counts

    @property
    def is_stream(self) -> np.ndarray:
        return self.counts - self.drafts == 1

    def split_drafts(self) -> "Work":
        """The same tokens, with each draft as a row's step of its own."""
        if not np.any(self.drafts):
            return self
        owner, index = enumerate_runs(1 + self.drafts * self.draws)
        counts, lengths = (self.counts - self.drafts)[owner], (self.lengths - self.drafts)[owner] + index
        return Work(self.rows[owner], counts, lengths, self.draws[owner], self.padded)


NO_WORK = Work(np.zeros(0, int), np.zeros(0, int), np.zeros(0, int), np.zeros(0, bool))  # every token is padding


class RowTable:
    def __init__(self, device: torch.device, rows: int, max_model_len: int) -> None:
        # A sequence that fills the context still draws one token. The host's zeros cost no memory until they are used.
        self.tokens = torch.from_numpy(np.zeros((rows, max_model_len + 1), np.int32)).to(device)
        self.computed, self.known, self.prompt_lengths = np.zeros((3, rows), np.int64)

    def admit(self, admission: Admission) -> None:
        row, known = admission.row, len(admission.tokens)
        self.computed[row], self.known[row], self.prompt_lengths[row] = (
            admission.computed,
            known,
            admission.prompt_length,
        )
        self.tokens[row, :known] = upload(self.tokens.device, np.array(admission.tokens, np.int32))[0]

    def advance(self, step: Step) -> Work:
        rows, counts = np.array(step.rows, np.int64), np.array(step.counts, np.int64)
        lengths, known = self.computed[rows] + counts, self.known[rows]
        computed, draws = np.minimum(lengths, known), lengths >= known
        self.computed[rows], self.known[rows] = computed, known + draws
        padded = step.padded and PlanSize.of(*step.padded, step.longest)
        drafted = (step.drafted, step.drafts) if step.drafted else None
        return Work(rows, counts, lengths, draws, padded, lengths - computed, drafted)

    def places(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Indices into `tokens`, flattened."""
        return rows * self.tokens.shape[1] + positions
