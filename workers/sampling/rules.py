"""The interface of a rule: something that changes logits before the draw."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from moeray.messages import Admission


class Draws(NamedTuple):
    """The sequences that draw in this step: row i of the logits belongs to `rows[i]`."""

    rows: np.ndarray
    lengths: np.ndarray  # tokens before the one being drawn
    prompt_lengths: np.ndarray
    device_tokens: Tensor  # [all rows, positions]
    host_tokens: Callable[[int], list[int]]  # a row's prompt and output; it waits for the steps before this one
    errors: dict[int, str]  # a rule ends a row's sequence by naming the cause here


class Rule(Protocol):
    def admit(self, admission: Admission) -> None:
        """Called for every admission, so that a rule also forgets the row's last sequence."""

    def apply(self, logits: Tensor, draws: Draws) -> None:
        """Changes float32 `logits` in place, without waiting for the GPU unless it needs `host_tokens`."""
