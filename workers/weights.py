"""Allocates the parts of a checkpoint that one rank needs, and lists the reads that fill them."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moeray.errors import StartupError
from moeray.kernels.codes import BITS
from moeray.kernels.matrix import Matrix
from moeray.workers.quantized.formats import WHOLE, Format, Rounded
from moeray.workers.quantized.repacking import finer_block
from moeray.workers.quantized.schemes import Scheme
from moeray.workers.stored import DTYPES

GRAIN = 32  # an FP8 tensor-core product is this deep, and a chunk of 4-bit codes this long
FP8_BLOCK = 128, 128  # for FP8 that is scaled by row: the blocks' scales are 1, and the rows' become factors
FINEST_FP8_BLOCK = 64  # finer ones would make tiles as small, so their codes are packed and meet 16-bit activations

Index = tuple[int | slice, ...]


class Piece(NamedTuple):
    """Some rows and columns of the stored matrix `name`.weight, or of one matrix in a stored stack."""

    name: str
    shape: tuple[int, ...]
    rows: range
    columns: range
    stack_index: tuple[int, ...] = ()

    @classmethod
    def of(cls, name: str, shape: tuple[int, int], rows: range | None = None, columns: range | None = None) -> "Piece":
        return cls(name, shape, range(shape[0]) if rows is None else rows, columns or range(shape[1]))


class Read(NamedTuple):
    """target[place] = stored[name][part]"""

    target: Tensor
    place: Index
    name: str
    part: Index


class Repack(NamedTuple):
    """A `piece` in that `format` fills one `slot` of `stack`, from row `start` on."""

    stack: Matrix
    slot: int
    start: int
    piece: Piece
    format: Format


@dataclass
class Weights:
    device: torch.device
    dtype: torch.dtype
    scheme: Scheme = field(default_factory=Scheme)
    stored: dict[str, Any] | None = None  # the checkpoint's tensors, unless weights are random
    fp8_products: bool = True  # whether the device can multiply in FP8

    tensors: dict[str, Tensor] = field(default_factory=dict)  # each under the first name that fills it
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # what the checkpoint must hold, for this stage
    elsewhere: tuple[str, ...] = ()  # the starts of the names that other stages read
    formats: dict[str, Format] = field(default_factory=dict)  # of the stored matrices that are not read as they are
    quantized: list[Matrix] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    repacks: list[Repack] = field(default_factory=list)
    afterwards: list[Callable[[], object]] = field(default_factory=list)  # run in order, once the tensors are filled

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def count(self) -> int:
        """Of weights, however they are kept."""
        hidden = sum(math.prod(matrix.shape) - sum(map(torch.numel, matrix.tensors)) for matrix in self.quantized)
        return sum(map(torch.numel, self.tensors.values())) + hidden

    @functools.cached_property
    def one_expert_will_do(self) -> bool:
        """Whether only sizes are wanted, and the scheme names no expert by number. Listing all can take seconds."""
        patterns = *self.scheme.ignored, *(target for rule in self.scheme.rules for target in rule.targets)
        is_dry = self.device.type == "meta" and self.stored is None
        return is_dry and not any(re.search(r"experts\W+\d", pattern) for pattern in patterns)

    def vectors(
        self, parts: Sequence[tuple[str, int, range]], dtype: torch.dtype | None = None, row: Sequence[int] = ()
    ) -> Tensor:
        """Parts of stored vectors, each given as (name, length, wanted range), end to end. An entry may be a `row`."""
        shape, start = (sum(len(part) for *_, part in parts), *row), 0
        target = self._allocate(parts[0][0], shape, dtype or self.dtype)
        for name, length, part in parts:
            self.shapes[name] = (length, *row)
            self.reads.append(
                Read(target, (slice(start, start + len(part)),), name, (_slice(part), *(slice(None) for _ in row)))
            )
            start += len(part)
        return target

    def whole(self, name: str, length: int, *row: int, dtype: torch.dtype | None = None) -> Tensor:
        """All of a stored tensor of shape [length, *row], which is never quantised."""
        return self.vectors([(name, length, range(length))], dtype, row)

    def gains(self, names: Sequence[str], width: int, centred: bool = False) -> Tensor:
        """Norms' weights, end to end. `centred` ones are stored less 1, and 16 bits could not hold the sum."""
        gains = self.vectors([(name, width, range(width)) for name in names], torch.float32 if centred else None)
        if centred and self.stored is not None:
            self.afterwards.append(lambda: gains.add_(1))
        return gains

    def matrix(self, pieces: Sequence[Piece], quantizable: bool = True) -> Matrix:
        """`pieces`, one below the other."""
        return self.stack([pieces], range(1), 1, quantizable).of_expert(0)

    def stack(self, matrices: Sequence[Sequence[Piece]], own: range, room: int, quantizable: bool = True) -> Matrix:
        """Those of `matrices` that are this rank's `own`, each made of pieces one below the other, in `room` slots.

        It is quantised if it may be and all pieces are in one format. Otherwise it is plain, however they are stored.
        """
        formats = {piece.name: self._declare(piece, quantizable) for pieces in matrices for piece in pieces}
        kinds = set(formats.values())
        stack = self._allocate_stack(
            matrices[own.start], room, kinds.pop() if quantizable and len(kinds) == 1 else None
        )
        for slot, pieces in enumerate(matrices[own.start : own.stop]):
            start = 0
            for piece in pieces:
                if format := formats[piece.name]:
                    self.repacks.append(Repack(stack, slot, start, piece, format))
                elif piece.rows:
                    place = (slot, slice(start, start + len(piece.rows)))
                    part: Index = (*piece.stack_index, _slice(piece.rows), _slice(piece.columns))
                    self.reads.append(Read(stack.values, place, f"{piece.name}.weight", part))
                start += len(piece.rows)
        return stack

    def _declare(self, piece: Piece, quantizable: bool) -> Format | None:
        """Finds how its matrix is stored, and notes the tensors that the checkpoint must then hold."""
        name, (*stack, rows, columns) = piece.name, piece.shape
        format = self.scheme.format_of(name, piece.shape, self.stored)
        if not quantizable and (self.stored is None or isinstance(format, Rounded)):
            format = None
        for suffix, shape in (format.shapes(rows, columns) if format else {"weight": (rows, columns)}).items():
            self.shapes[f"{name}.{suffix}"] = (*stack, *shape)
        if format:
            self.formats[name] = format
        return format

    def _allocate_stack(self, pieces: Sequence[Piece], room: int, format: Format | None) -> Matrix:
        name, rows, columns = pieces[0].name, sum(len(piece.rows) for piece in pieces), len(pieces[0].columns)

        def allocate(suffix: str, height: int, width: int, dtype: torch.dtype) -> Tensor:
            return self._allocate(f"{name}.{suffix}", (room, rows // height, columns // width), dtype)

        if format is None:
            return Matrix(allocate("weight", 1, 1, self.dtype))
        if (columns | pieces[0].columns.start) % GRAIN:
            raise StartupError(
                f"a rank's share of {name} is {len(pieces[0].rows)} x {columns}, and {format.code.upper()} needs "
                f"multiples of {GRAIN}; use fewer ranks, or add --enable-expert-parallel"
            )
        by_row, shares = format.block[1] == WHOLE, [piece.rows for piece in pieces]
        block = finer_block(FP8_BLOCK if by_row else format.block, shares, pieces[0].columns)
        if format.code == "fp8" and self.fp8_products and min(block) >= FINEST_FP8_BLOCK:
            stack = Matrix(
                allocate("weight", 1, 1, torch.float8_e4m3fn),
                allocate("scales", *block, torch.float32),
                factors=allocate("factors", 1, columns, torch.float32) if by_row else None,
            )
        else:
            width, dtype = columns if by_row else block[1], self._type_of_scales(name, format)
            stack = Matrix(
                allocate("weight", 1, 32 // BITS[format.code], torch.int32),
                allocate("scales", 1, width, dtype),
                allocate("zeros", 1, width, dtype) if format.has_zeros else None,
                allocate("factors", 1, columns, torch.float32) if format.has_factor else None,
                format.code,
            )
        self.quantized.append(stack)
        return stack

    def _type_of_scales(self, name: str, format: Format) -> torch.dtype:
        """The stored one, so that nothing is rounded."""
        if self.stored is None:
            return torch.uint8 if format.code == "fp4" or format.block == (32, 32) else self.dtype
        dtype = DTYPES.get(self.stored[f"{name}.{format.scales}"].dtype, self.dtype)
        return torch.uint8 if dtype.itemsize == 1 else dtype

    def _allocate(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        while name in self.tensors:  # several may be cut from one stored tensor
            name = f"+{name}"
        self.tensors[name] = torch.empty(shape, dtype=dtype, device=self.device)
        return self.tensors[name]


def _slice(part: range) -> slice:
    return slice(part.start, part.stop)
