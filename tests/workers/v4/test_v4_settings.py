"""Engram's constants, and what V4 and V4.1 refuse."""

import shutil

import pytest
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models

from moeray.cluster.planning.estimates import kv_tokens
from moeray.cluster.planning.gpus import Cluster, read_gpus
from moeray.cluster.planning.layouts import lay_out
from moeray.config import EngineConfig
from moeray.errors import StartupError
from moeray.workers.footprint import footprint_of
from moeray.workers.layers.v4.config import ConfigV41
from moeray.workers.layers.v4.engram import fold, multipliers_of, primes_of
from tests.workers.steps import start
from tests.workers.test_parity import config_for
from tests.workers.v4.checkpoints import V41


def test_the_primes_of_the_real_config_fill_its_tables():
    real = {"engram_vocab_size": 16_000_000, "engram_n_heads": 8, "engram_compressed_vocab_size": 99_092}
    config = ConfigV41.parse(V41 | real)
    assert [sum(primes_of(config, table)) for table in range(2)] == [384_006_168, 384_016_682]
    assert multipliers_of(config, 14) == [67716810739261, 51510806800915, 30921347202721, 82619226485591]


def test_the_fold_joins_tokens_that_differ_in_case_accents_or_spacing():
    tokens = ["the", "ĠThe", "THÃī", "Ġ", "ĊĊ", "aĠĠb", "aĉb", "Ã", "Ä", "Ìģ", "ÌĢ", "then"]  # in byte-level letters
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    assert fold(tokenizer) == [0, 0, 0, 1, 1, 2, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"pipeline_parallel_size": 2}, "do not support --pipeline-parallel-size"),
        ({"deterministic": True}, "do not support --deterministic"),
        ({"kv_cache_dtype": "int8"}, "do not support --kv-cache-dtype"),
        ({"tensor_parallel_size": 8}, "4 groups of attention heads do not divide over 8 ranks"),
        ({"hf_overrides": {"head_dim": "wide"}}, "not valid.*head_dim"),
        ({"hf_overrides": {"num_hidden_layers": 9}}, "compress_ratios has no entry"),
        ({"hf_overrides": {"kv_source_layer_ids": [3]}}, "layer 1 follows no layer"),
        ({"hf_overrides": {"engram_vocab_size": 200}}, "660 rows where its hashes need"),
        ({"speculative_config": {"num_speculative_tokens": 6}}, "at most 5 tokens"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weights_are_read(v41, fields, words):
    with pytest.raises(StartupError, match=words):
        footprint_of(config_for(v41.folder / "plain", **fields), 0, 90)


def test_a_plan_sets_the_rings_slots_aside(v4):
    config, cluster = EngineConfig(model=str(v4 / "plain")), Cluster(*read_gpus("1xH100"))
    rank = footprint_of(config, 0, 90)
    lost = kv_tokens(rank._replace(state_bytes=0), config, cluster) - kv_tokens(rank, config, cluster)
    assert lost == pytest.approx((256 + 128) * rank.state_bytes / rank.token_bytes, abs=rank.page_size)


def test_a_plan_counts_engram_s_tables_as_the_host_s(v41):
    stored = load_file(v41.folder / "plain" / "model.safetensors")
    tables = sum(tensor.nbytes for name, tensor in stored.items() if ".engram.embed." in name)
    config = EngineConfig(model=str(v41.folder / "plain"), tensor_parallel_size=2)
    assert lay_out(config, Cluster(*read_gpus("2xH100"))).host_bytes == tables / 2 > 0


def test_tables_that_the_host_cannot_hold_are_refused(v41):
    huge = {"engram_num_embeddings": [2**31 - 1] * 2, "engram_head_dim": 2**14}
    with pytest.raises(StartupError, match=r"Engram's tables need 67584\.0 GiB of this host's memory"):
        start(config_for(v41.folder / "plain", hf_overrides=huge))


def test_engram_refuses_another_tokenizer_or_none(v41, tmp_path):
    folder = shutil.copytree(v41.folder / "plain", tmp_path / "copy")
    with pytest.raises(StartupError, match="folds to 230 ids where Engram's tables were made for 231"):
        start(config_for(folder, hf_overrides={"engram_compressed_vocab_size": 231}))
    (folder / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match=r"Engram needs .*tokenizer\.json"):
        start(config_for(folder))
