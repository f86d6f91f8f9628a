"""Maps float32 to int32 and back, keeping order."""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-(2**31))


@triton.jit
def to_ordered(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def from_ordered(key: tl.tensor) -> tl.tensor:
    return (key ^ ((key >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
