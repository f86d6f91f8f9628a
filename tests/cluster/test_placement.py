import pytest
from ray._raylet import RESOURCE_UNIT_SCALING

from moeray.cluster.placement import bundles, check_fits, rank_bundles, shortage, threads_per_rank
from moeray.config import EngineConfig
from moeray.errors import StartupError


def config(ranks=1, **options):
    return EngineConfig(model="m", tensor_parallel_size=ranks, **options)


def test_a_tensor_parallel_group_is_one_bundle_of_gpus_if_there_are_any():
    assert bundles(config(4), {"CPU": 8, "GPU": 1}) == [{"GPU": 4}]
    assert bundles(config(2, gpus_per_rank=0.3), {"GPU": 1}) == [{"GPU": 0.6}]
    assert bundles(config(3, gpus_per_rank=0.5), {"GPU": 2}) == [{"GPU": 2}]
    assert bundles(config(2, device="cpu"), {"CPU": 8, "GPU": 1}) == [{"CPU": 2}]
    assert bundles(config(2, device="cuda"), {"CPU": 8}) == [{"GPU": 2}]


def test_a_part_of_a_gpu_holds_its_ranks_as_ray_counts_them():
    for ranks in range(1, 9):
        for share in (hundredths / 100 for hundredths in range(1, 100 // ranks + 1)):
            [bundle] = bundles(config(ranks, gpus_per_rank=share), {"GPU": 1})
            assert ranks * int(share * RESOURCE_UNIT_SCALING) <= int(bundle["GPU"] * RESOURCE_UNIT_SCALING)
            assert bundle["GPU"] < ranks * share + 0.001


def test_ranks_are_ordered_by_node():
    assert rank_bundles(["b", "a", "b", "c", "a"], 2) == [0, 0, 2, 2, 1, 1, 4, 4, 3, 3]


def test_ranks_and_engines_share_a_nodes_cores():
    nodes = {"a": {"CPU": 2}, "b": {"CPU": 17}}
    assert threads_per_rank(["a", "a", "a", "b", "b"], nodes) == [1, 1, 1, 8, 8]
    assert threads_per_rank(["b", "b"], nodes, engines=4) == [4, 4]


def test_a_shortage_names_the_resource_and_a_group_that_no_node_can_hold():
    nodes = [{"CPU": 4}, {"GPU": 4}, {"GPU": 4}]
    assert shortage([{"GPU": 4}] * 2, nodes, {"GPU": 5}).endswith("each on one node: 5 of the cluster's 8 are free")
    assert "the largest node has 4; lower --tensor-parallel-size" in shortage([{"GPU": 8}], nodes, {"GPU": 8})


def test_too_few_gpus_are_refused_with_a_share_that_fits():
    with pytest.raises(StartupError, match=r"5 ranks need 5 GPUs, and this machine has 2.*--gpus-per-rank 0\.33"):
        check_fits([config(5)], 2)
    check_fits([config(5, gpus_per_rank=0.33)], 2)
    check_fits([config(gpus_per_rank=0.5)] * 4 + [config(8, device="cpu")], 2)
    with pytest.raises(StartupError, match="3 ranks need 3 GPUs"):
        check_fits([config(gpus_per_rank=0.6)] * 3, 2)
    with pytest.raises(StartupError, match="--device cpu"):
        check_fits([config(device="cuda")], 0)
