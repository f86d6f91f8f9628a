"""How checkpoints store a quantised matrix. Each format names its tensors, and reads rows of them as plain codes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from moeray.errors import StartupError
from moeray.kernels.codes import BITS, Code, midpoint

WHOLE = 1 << 30  # as a side of a block: all rows, or all columns
AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word keeps each of its eight outputs

Shapes = dict[str, tuple[int, ...]]


class Fetch(Protocol):
    def __call__(self, suffix: str, rows: slice = ...) -> Tensor:
        """Rows of one of the matrix's stored tensors."""


class Band(NamedTuple):
    """Some whole rows of a matrix, in the terms of `kernels.codes`."""

    codes: Tensor  # uint8, one for each weight
    scales: Tensor  # one for each block
    zeros: Tensor | None = None
    factor: Tensor | None = None


@dataclass(frozen=True)
class Format(ABC):
    code: Code
    block: tuple[int, int]  # the (rows, columns) that share a scale
    has_zeros: bool = False
    scales: str = "weight_scale"  # the tensor whose type the scales have
    codes: str = "weight"

    has_factor: ClassVar[bool] = False
    # Stored by some exporters, and not needed. Inputs' scales are among them: activations are never rounded by those.
    spare: ClassVar[tuple[str, ...]] = (
        "weight_shape", "weight_zero_point", "input_scale", "input_zero_point", "input_global_scale",
    )  # fmt: skip

    @property
    def types(self) -> tuple[str, ...]:
        """Those that the codes may be stored in, in safetensors' words."""
        return ("I32",)

    @abstractmethod
    def shapes(self, rows: int, columns: int) -> Shapes:
        """The stored tensors, by the last part of their names."""

    @abstractmethod
    def read(self, fetch: Fetch, rows: slice) -> Band:
        """`rows` start at a multiple of 8, and at the edge of a block unless one block holds all rows."""

    def suits(self, columns: int) -> bool:
        """Whether the kernels could take a whole matrix this wide."""
        return columns % 32 == 0

    def blocks(self, rows: int, columns: int) -> tuple[int, int]:
        return -(-rows // self.block[0]), -(-columns // self.block[1])

    def _fields(self, words: Tensor) -> Tensor:
        """The codes in each row of `words`, the lowest bits first."""
        octets = words.contiguous().view(torch.uint8)
        return octets if BITS[self.code] == 8 else torch.stack((octets & 15, octets >> 4), -1).flatten(-2)

    def _scales(self, fetch: Fetch, rows: slice) -> Tensor:
        return fetch(self.scales, coarser(rows, self.block[0]))


def coarser(rows: slice, size: int) -> slice:
    """The runs of `size` that hold `rows`."""
    return slice(rows.start // size, -(-rows.stop // size))


@dataclass(frozen=True)
class Bytes(Format):
    """Codes in order along each row: FP8, signed INT8, or FP4 with the low nibble first."""

    @property
    def types(self) -> tuple[str, ...]:
        return {"fp8": ("F8_E4M3",), "int8": ("I8",)}.get(self.code, ("U8", "I8"))

    def shapes(self, rows: int, columns: int) -> Shapes:
        return {self.codes: (rows, columns * BITS[self.code] // 8), self.scales: self.blocks(rows, columns)}

    def read(self, fetch: Fetch, rows: slice) -> Band:
        codes = self._fields(fetch(self.codes, rows))
        return Band(codes ^ 0x80 if self.code == "int8" else codes, self._scales(fetch, rows))


@dataclass(frozen=True)
class NVFP4(Bytes):
    """One number scales the whole matrix. ModelOpt stores it, and compressed-tensors its inverse."""

    factor: str = "weight_scale_2"
    has_factor = True

    def shapes(self, rows: int, columns: int) -> Shapes:
        return super().shapes(rows, columns) | {self.factor: ()}

    def read(self, fetch: Fetch, rows: slice) -> Band:
        (codes, scales, *_), factor = super().read(fetch, rows), fetch(self.factor).float().view(())
        return Band(codes, scales.view(torch.uint8), None, 1 / factor if "global" in self.factor else factor)


@dataclass(frozen=True)
class Words(Format):
    """compressed-tensors' `pack-quantized`: codes are packed along rows, and zeros down columns."""

    codes: str = "weight_packed"

    def shapes(self, rows: int, columns: int) -> Shapes:
        each, (down, across) = 32 // BITS[self.code], self.blocks(rows, columns)
        zeros: Shapes = {"weight_zero_point": (-(-rows // each), across)} if self.has_zeros else {}
        return {self.codes: (rows, -(-columns // each)), self.scales: (down, across), **zeros}

    def read(self, fetch: Fetch, rows: slice) -> Band:
        codes, zeros = self._fields(fetch(self.codes, rows)), None
        if self.has_zeros:
            zeros = self._fields(fetch("weight_zero_point", coarser(rows, 32 // BITS[self.code])).T).T[: len(codes)]
        return Band(codes, self._scales(fetch, rows), zeros)


@dataclass(frozen=True)
class AWQ(Format):
    """Everything is transposed, and eight outputs share a word."""

    scales: str = "scales"
    codes: str = "qweight"

    def shapes(self, rows: int, columns: int) -> Shapes:
        groups = self.blocks(rows, columns)[1]
        return {self.codes: (columns, rows // 8), "qzeros": (groups, rows // 8), self.scales: (groups, rows)}

    def read(self, fetch: Fetch, rows: slice) -> Band:
        codes, zeros = (
            self._fields(fetch(name)[:, coarser(rows, 8), None])[..., AWQ_NIBBLES].flatten(1).T
            for name in (self.codes, "qzeros")
        )
        return Band(codes, fetch(self.scales)[:, rows].T, zeros)


@dataclass(frozen=True)
class GPTQ(Format):
    """Everything is transposed. Codes are packed by input, and zeros by output."""

    scales: str = "scales"
    codes: str = "qweight"
    zeros_less: int = 1  # the first version of the format stores each zero less 1
    spare = ("g_idx", "bias")  # AutoGPTQ gave every layer a bias, of zeros

    def shapes(self, rows: int, columns: int) -> Shapes:
        each, groups = 32 // BITS[self.code], self.blocks(rows, columns)[1]
        return {self.codes: (columns // each, rows), "qzeros": (groups, rows // each), self.scales: (groups, rows)}

    def read(self, fetch: Fetch, rows: slice) -> Band:
        stored_zeros = self._fields(fetch("qzeros"))[:, rows].T
        zeros = (stored_zeros + self.zeros_less) & (2 * midpoint(self.code) - 1)
        if not self.has_zeros and (zeros != midpoint(self.code)).any():
            raise StartupError("a GPTQ matrix has zero points, but the config says sym; set sym to false there")
        codes = self._fields(fetch(self.codes)[:, rows].T)
        return Band(codes, fetch(self.scales)[:, rows].T, zeros if self.has_zeros else None)


@dataclass(frozen=True)
class Rounded(Format):
    """A 16-bit matrix, rounded to the nearest codes as it is read. Scales are chosen as compressed-tensors does.

    Clipping 4-bit groups to their least squared error would cost Granite 7% more perplexity.
    """

    scales: str = "weight"

    @property
    def types(self) -> tuple[str, ...]:
        return "BF16", "F16", "F32"

    def shapes(self, rows: int, columns: int) -> Shapes:
        return {"weight": (rows, columns)}

    def suits(self, columns: int) -> bool:
        return super().suits(columns) and (self.block[1] == WHOLE or columns % self.block[1] == 0)

    def read(self, fetch: Fetch, rows: slice) -> Band:
        weight, half = fetch("weight", rows), midpoint(self.code)
        groups = weight.view(len(weight), self.blocks(*weight.shape)[1], -1)
        scales = groups.abs().amax(-1) / (half - 0.5 if half else 448)
        scales = scales.where(scales > 0, 1)
        ideal = (groups / scales.float()[..., None]).flatten(1).float()
        if half:
            return Band(ideal.round_().add_(half).clamp_(0, 2 * half - 1).to(torch.uint8), scales)
        return Band(ideal.clamp_(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8), scales)
