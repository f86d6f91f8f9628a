"""Arrays that the host works out once a step, for the layers that ask for them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from moeray.kernels.attention_plan import PlanSize
from moeray.messages import Admission
from moeray.workers.rows import Work


class Feed:
    """A layer registers one with `Shard.feed`, and finds its value in `batch.fed`. Equal feeds are made once."""

    def admit(self, admission: Admission) -> None:
        pass

    def arrays(self, work: Work, size: PlanSize) -> Sequence[np.ndarray]:
        """Their shapes may depend on `size` alone: a CUDA graph reads them."""
        raise NotImplementedError

    def read(self, tensors: Iterator[Tensor]) -> Any:
        """Takes those arrays, now on the device, from the front of `tensors`."""
        raise NotImplementedError

    def correct(self, value: Any, positions: Tensor) -> None:
        """Changes what `read` gave, on the device, now that drafts have moved streams on to these `positions`."""

    def rehearse(self) -> None:
        """Does its costliest work, so that the warm-up counts the memory."""
