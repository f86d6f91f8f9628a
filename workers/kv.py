"""A rank's paged KV cache: the tensors and the page tables. Which page is whose is the scheduler's business."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from moeray.kernels.attention_plan import Geometry
from moeray.kernels.platform import Platform
from moeray.messages import PageGrant
from moeray.workers.transfer import upload


@dataclass
class LayerCache:
    geometry: Geometry
    pages: Tensor = field(default_factory=lambda: torch.empty(0))  # [pages, 2, kv_heads, page_size, width]

    @property
    def page_shape(self) -> torch.Size:
        return torch.Size((2, self.geometry.kv_heads, self.geometry.page_size, self.geometry.width))


class PagedKV:
    def __init__(self, platform: Platform, page_size: int, rows: int, max_model_len: int) -> None:
        self.platform, self.page_size = platform, page_size
        self.layers: list[LayerCache] = []
        self.host_table = np.zeros((rows, -(-max_model_len // page_size)), np.int32)
        self.page_table = torch.tensor(self.host_table, device=platform.device)

    def declare(self, geometry: Geometry) -> LayerCache:
        """A layer asks for a cache. It has pages once `allocate` has run."""
        self.layers.append(LayerCache(geometry))
        return self.layers[-1]

    @property
    def page_bytes(self) -> int:
        return sum(layer.page_shape.numel() * layer.geometry.dtype.itemsize for layer in self.layers)

    def allocate(self, pages: int) -> None:
        # The kernels read whole tiles, so even unused entries must be finite. The reference reads only what was
        # written, and an untouched page then costs no memory.
        make = torch.zeros if self.platform.uses_triton else torch.empty
        for layer in self.layers:
            layer.pages = make(pages, *layer.page_shape, dtype=layer.geometry.dtype, device=self.platform.device)

    def grant(self, grants: Sequence[PageGrant]) -> None:
        if not grants:
            return
        starts = [grant.row * self.host_table.shape[1] + grant.start for grant in grants]
        entries = np.array(
            [start + i for start, grant in zip(starts, grants, strict=True) for i in range(len(grant.pages))], np.int64
        )
        self.host_table.flat[entries] = [page for grant in grants for page in grant.pages]
        self.page_table.view(-1).index_copy_(0, *upload(self.platform.device, entries, self.host_table.flat[entries]))

    def slots(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Where each (row, position) is stored: page * page_size + offset."""
        return self.host_table[rows, positions // self.page_size] * self.page_size + positions % self.page_size
