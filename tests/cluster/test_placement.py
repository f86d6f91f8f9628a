import pytest

from moeray.cluster.placement import check_fits, rank_bundle, threads_per_rank
from moeray.config import EngineConfig
from moeray.errors import StartupError


def config(ranks=1, **options):
    return EngineConfig(model="m", tensor_parallel_size=ranks, **options)


def test_ranks_take_gpus_if_there_are_any():
    assert rank_bundle(config(2, gpus_per_rank=0.5), {"CPU": 8, "GPU": 1}) == {"GPU": 0.5}
    assert rank_bundle(config(2, device="cpu"), {"CPU": 8, "GPU": 1}) == {"CPU": 1}
    assert rank_bundle(config(2, device="cuda"), {"CPU": 8}) == {"GPU": 1}


def test_ranks_share_cores_when_they_outnumber_them():
    assert rank_bundle(config(4), {"CPU": 2}) == {"CPU": 0.5}
    assert threads_per_rank(["a", "a", "a", "b", "b"], {"a": 2, "b": 17}) == [1, 1, 1, 8, 8]


def test_too_few_gpus_are_refused_with_a_share_that_fits():
    machine = {"CPU": 8, "GPU": 2}
    with pytest.raises(StartupError, match=r"5 ranks need 5 GPUs, and this machine has 2.*--gpus-per-rank 0\.33"):
        check_fits(config(5), machine)
    check_fits(config(5, gpus_per_rank=0.33), machine)
    with pytest.raises(StartupError, match="3 ranks need 3 GPUs"):
        check_fits(config(3, gpus_per_rank=0.6), machine)
    with pytest.raises(StartupError, match="--device cpu"):
        check_fits(config(device="cuda"), {"CPU": 8})
