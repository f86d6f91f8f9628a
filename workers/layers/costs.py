"""What layers declare as they are built, so that `moeray plan` needs to know no model. No step reads it."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple


class Scan(NamedTuple):
    """A layer's pass over a sequence's keys, where that is not ordinary attention."""

    bytes: int  # for each key, as are the next two
    operations: float  # for a stream's token, scaled up where the kernel is slower than a large product
    chunk_operations: float  # for a chunk's token
    most_keys: float = math.inf
    tokens_each_key: int = 1


@dataclass
class Costs:
    """Of one rank's blocks. The embedding, the head, a vision tower and a drafter are no part of them."""

    weight_bytes: int = 0
    weights: int = 0
    host_bytes: int = 0  # of weights that stay in the host's memory, which are not among those above
    query_width: int = 0  # summed over its layers
    dense_inner: int = 0  # the widest
    residual_copies: int = 0  # under hyper-connections
    scans: list[Scan] = field(default_factory=list)  # a drafter's too, as its cache is counted with the model's
