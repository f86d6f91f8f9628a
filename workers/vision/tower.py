"""Qwen3.6's vision tower. Each rank of the first stage has all of it, so it needs no collective."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from moeray.errors import StartupError
from moeray.kernels.patch_attention import attend_patches
from moeray.workers.checkpoint import ModelConfig
from moeray.workers.weights import Weights

EPS, ROPE_THETA = 1e-6, 10_000.0


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor

    def linear(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight.flatten(1), self.bias)

    def norm(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, EPS)


class Tower:
    def __init__(self, weights: Weights, name: str, config: ModelConfig) -> None:
        if config.hidden_act != "gelu_pytorch_tanh":
            raise StartupError(f"a vision tower with {config.hidden_act!r} is not supported; use --max-image-tokens 0")

        def affine(part: str, rows: int, *row: int) -> Affine:
            return Affine(
                weights.whole(f"{name}.{part}.weight", rows, *row), weights.whole(f"{name}.{part}.bias", rows)
            )

        self.patch, self.frames, self.merge = config.patch_size, config.temporal_patch_size, config.spatial_merge_size
        self.heads, self.token_side = config.num_heads, self.patch * self.merge
        width, inner, merged = config.hidden_size, config.intermediate_size, config.hidden_size * self.merge**2
        self.embed = affine("patch_embed.proj", width, 3, self.frames, self.patch, self.patch)
        self.places = weights.whole(f"{name}.pos_embed.weight", config.num_position_embeddings, width)
        shapes = {
            "norm1": [width], "attn.qkv": [3 * width, width], "attn.proj": [width, width],
            "norm2": [width], "mlp.linear_fc1": [inner, width], "mlp.linear_fc2": [width, inner],
        }  # fmt: skip
        self.blocks = [
            [affine(f"blocks.{index}.{part}", *shape) for part, shape in shapes.items()]
            for index in range(config.depth)
        ]
        self.norm = affine("merger.norm", width)
        self.mix = affine("merger.linear_fc1", merged, merged)
        self.out = affine("merger.linear_fc2", config.out_hidden_size, merged)

    def __call__(self, pixels: Tensor) -> Tensor:
        """From [items, frames, height, width, 3] in 8 bits to [items, tokens, the decoder's width]."""
        rows, columns = pixels.shape[2] // self.patch, pixels.shape[3] // self.patch
        x = self.embed.linear(self._patches(pixels))
        x += self._places(rows, columns)
        cos, sin = self._angles(rows, columns)
        for first_norm, qkv, out, second_norm, up, down in self.blocks:
            x += out.linear(self._attend(qkv.linear(first_norm.norm(x)), cos, sin))
            x += down.linear(functional.gelu(up.linear(second_norm.norm(x)), approximate="tanh"))
        merged = self.norm.norm(x).view(len(x), -1, len(self.mix.bias))
        return self.out.linear(functional.gelu(self.mix.linear(merged)))

    def _attend(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        heads = qkv.unflatten(-1, (3 * self.heads, -1))
        turned = heads[:, :, : 2 * self.heads].unflatten(-1, (2, -1))  # a head's low half, and its high half
        turned.copy_((turned * cos).addcmul_(turned.flip(-2), sin))
        return attend_patches(heads).flatten(2)

    def _by_token(self, grid: Tensor) -> Tensor:
        """From [rows, columns, ...] to [patches, ...], with the patches of each token together."""
        return grid.unflatten(1, (-1, self.merge)).unflatten(0, (-1, self.merge)).transpose(1, 2).flatten(0, 3)

    def _patches(self, pixels: Tensor) -> Tensor:
        """[items, patches, channel x frame x row x column]. A picture fills every frame."""
        cut = pixels.expand(-1, self.frames, -1, -1, -1).unflatten(3, (-1, self.patch)).unflatten(2, (-1, self.patch))
        patches = self._by_token(cut.permute(2, 4, 0, 6, 1, 3, 5)).transpose(0, 1).flatten(2).contiguous()
        return (patches / 127.5 - 1).to(self.places.dtype)

    def _places(self, rows: int, columns: int) -> Tensor:
        """The learnt square of position embeddings, stretched to this grid."""
        square = self.places.float().unflatten(0, (math.isqrt(len(self.places)), -1)).permute(2, 0, 1)
        grid = functional.interpolate(square[None], (rows, columns), mode="bilinear", align_corners=True)
        return self._by_token(grid[0].permute(1, 2, 0)).to(self.places.dtype)

    def _angles(self, rows: int, columns: int) -> tuple[Tensor, Tensor]:
        """[patches, 1, 1 or 2, half a head] in float32. Half of the frequencies follow the row, and half the column."""
        count, device = self.places.shape[1] // self.heads // 4, self.places.device
        frequencies = ROPE_THETA ** -(torch.arange(count, device=device) / count)
        axes = torch.meshgrid(torch.arange(rows, device=device), torch.arange(columns, device=device), indexing="ij")
        angles = (self._by_token(torch.stack(axes, -1))[..., None] * frequencies).view(rows * columns, 1, 1, -1)
        return angles.cos(), torch.cat([-angles.sin(), angles.sin()], -2)
