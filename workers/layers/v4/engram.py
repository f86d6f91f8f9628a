"""Engram: V4.1's tables of n-gram embeddings, cut by row over all ranks and kept in host memory."""

import functools
import itertools
import math
from pathlib import Path

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, normalizers
from torch import Tensor

from moeray.config import EngineConfig
from moeray.errors import StartupError
from moeray.hub import model_folder
from moeray.kernels.engram import SCALE_GROUP, Hashing, add_gated, hash_ngrams, look_up
from moeray.kernels.linear import linear
from moeray.workers.batch import Batch
from moeray.workers.host_memory import check_host_room, host_rows
from moeray.workers.layers.shard import Shard
from moeray.workers.layers.v4.config import ConfigV41
from moeray.workers.weights import Piece, Read, Weights

SEED_STEP = 10_007
ROWS_IN_READ = 1 << 20
ADVICE = "use a host with more, or spread the ranks over more hosts"


class Engram:
    def __init__(self, shard: Shard, name: str, config: ConfigV41, layer: int, folded: Tensor) -> None:
        weights, index, self.mesh = shard.weights, config.engram_layer_ids.index(layer), shard.mesh
        primes, rows, width = primes_of(config, index), config.engram_num_embeddings[index], config.engram_head_dim
        if sum(primes) > rows:
            raise StartupError(f"{name} has {rows} rows where its hashes need {sum(primes)}; check config.json")
        numbers = multipliers_of(config, layer), primes, np.cumsum([0, *primes[:-1]])
        tensors = (torch.tensor(part, dtype=torch.int64, device=weights.device) for part in numbers)
        self.hashing = Hashing._make((folded, *tensors, config.engram_pad_token_id))

        rank, ranks = self.mesh.stage.rank, self.mesh.stage.size
        self.own = range(rank * rows // ranks, (rank + 1) * rows // ranks)
        self.values = self._table(weights, f"{name}.embed.weight", (rows, width), torch.float8_e4m3fn)
        self.scales = self._table(weights, f"{name}.embed.scale", (rows, width // SCALE_GROUP.value))
        shard.costs.host_bytes += self.values.nbytes + self.scales.nbytes
        copies, hidden, self.eps = config.hc_mult, config.hidden_size, config.rms_norm_eps
        self.matrix = weights.matrix([Piece.of(f"{name}.wkv", ((copies + 1) * hidden, len(primes) * width))])
        self.gains = weights.vectors([(f"{name}.{part}_weight", copies, range(copies)) for part in "qk"], row=[hidden])

    def _table(self, weights: Weights, name: str, shape: tuple[int, int], dtype: torch.dtype = torch.uint8) -> Tensor:
        """Its own rows of a stored tensor of bytes."""
        table = host_rows(len(self.own), shape[1], weights.device, self, ADVICE).view(dtype)
        weights.shapes[name] = shape
        for start in range(0, len(self.own), ROWS_IN_READ):
            place, part = slice(start, start + ROWS_IN_READ), self.own[start : start + ROWS_IN_READ]
            weights.reads.append(Read(table, (place,), name, (slice(part.start, part.stop), slice(None))))
        if weights.stored is None:
            weights.afterwards.append(functools.partial(_fill_randomly, table))
        return table

    def __call__(self, copies: Tensor, batch: Batch) -> None:
        rows, stage = hash_ngrams(batch.tokens, batch.places, batch.positions, self.hashing), self.mesh.stage
        is_wide = stage.size > self.mesh.tensor.size  # other groups' tokens need this rank's rows too
        if is_wide:
            rows = stage.all_gather(rows)[:: self.mesh.tensor.size].flatten(0, 1).contiguous()
        found = stage.all_reduce(look_up(rows, self.values, self.scales, self.own.start, copies.dtype))
        if is_wide:
            found = found.split(len(copies))[self.mesh.place.group]
        add_gated(copies, linear(found, self.matrix), self.gains, self.eps)


def primes_of(config: ConfigV41, index: int) -> list[int]:
    """The tables take primes in rising order, one for each head of each n-gram length."""
    count = (config.engram_max_ngram_size - 1) * config.engram_n_heads
    numbers = itertools.count(max(config.engram_vocab_size, 2))
    primes = (number for number in numbers if all(number % factor for factor in range(2, math.isqrt(number) + 1)))
    return list(itertools.islice(primes, index * count, (index + 1) * count))


def multipliers_of(config: ConfigV41, layer: int) -> list[int]:
    """Odd, and small enough that a product with a folded id fits 63 bits."""
    bound = (2**63 - 1) // config.engram_compressed_vocab_size // 2
    return (
        2 * np.random.default_rng(SEED_STEP * layer).integers(bound, size=config.engram_max_ngram_size) + 1
    ).tolist()


def fold(tokenizer: Tokenizer) -> list[int]:
    """A number for each token, shared by those that differ only in case, accents or spacing."""
    stages = [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()]
    plain, strip = normalizers.Sequence([*stages, normalizers.Replace(Regex("[ \t\r\n]+"), " ")]), normalizers.Strip()
    numbers: dict[str, int] = {}

    def number(token: int) -> int:
        text = tokenizer.decode([token], skip_special_tokens=False)
        if "\ufffd" in text:  # a part of a character
            key = str(tokenizer.id_to_token(token))
        elif (key := plain.normalize_str(text)) != " ":
            key = strip.normalize_str(key) or text
        return numbers.setdefault(key, len(numbers))

    return [number(token) for token in range(tokenizer.get_vocab_size())]


def folded_ids(shard: Shard, config: ConfigV41) -> Tensor:
    """Random weights need no tokenizer, and take any fold."""
    count = config.engram_compressed_vocab_size
    folded = np.arange(config.vocab_size) % count
    if shard.weights.stored is not None:
        path = _tokenizer_file(shard.config)
        try:
            numbers = fold(Tokenizer.from_file(str(path)))
        except Exception as error:  # the library raises nothing narrower
            raise StartupError(f"Engram needs {path}, which cannot be read ({error}); download it again") from error
        if max(numbers) + 1 != count:
            raise StartupError(
                f"{path} folds to {max(numbers) + 1} ids where Engram's tables were made for {count}; "
                "use the model's own tokenizer"
            )
        folded[: len(numbers)] = numbers[: len(folded)]
    return torch.from_numpy(folded).to(shard.weights.device)


def check_host_memory(shard: Shard, config: ConfigV41) -> None:
    stage, device = shard.mesh.stage, shard.weights.device
    row_bytes = config.engram_head_dim + config.engram_head_dim // SCALE_GROUP.value
    size = sum(config.engram_num_embeddings) * row_bytes // stage.size
    if device.type != "meta":
        check_host_room(size, stage, device, "Engram's tables need", ADVICE)


def _tokenizer_file(config: EngineConfig) -> Path:
    own = model_folder(config.model, config.revision) / "tokenizer.json"
    return model_folder(config.tokenizer, None) / own.name if config.tokenizer and not own.exists() else own


def _fill_randomly(table: Tensor) -> None:
    generator, is_scale = torch.Generator().manual_seed(0), table.dtype == torch.uint8
    rows = torch.full((1,), 127) if is_scale else torch.randn(4096, table.shape[1], generator=generator)
    rows = rows.to(table.dtype).expand(4096, table.shape[1])
    for part in table.split(len(rows)):
        part.copy_(rows[: len(part)])
