"""A weight matrix, or a stack of them, as the kernels take it."""

from typing import NamedTuple

import torch
from torch import Tensor


class Matrix(NamedTuple):
    """`values` is [..., N, K]. In block FP8, each of `scales` [..., N / block_n, K / block_k] multiplies one block."""

    values: Tensor
    scales: Tensor | None = None

    @property
    def block(self) -> tuple[int, int]:
        """The (rows, columns) that share a scale."""
        rows, columns = self.values.shape[-2:]
        if self.scales is None:
            return rows, columns
        return rows // self.scales.shape[-2], columns // self.scales.shape[-1]

    def of_expert(self, expert: int) -> "Matrix":
        return Matrix(self.values[expert], None if self.scales is None else self.scales[expert])

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.values
        rows, columns = self.block
        return (self.values.float() * self.scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)).to(dtype)
