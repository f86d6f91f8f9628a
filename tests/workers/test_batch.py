import numpy as np
import pytest
import torch

from moeray.kernels.attention_plan import SHORT_KEYS
from moeray.kernels.platform import PLATFORMS
from moeray.workers.batch import lay_out, size_of
from moeray.workers.graphs import Graphs, graph_sizes
from moeray.workers.kv import PagedKV
from moeray.workers.rows import RowTable, Work
from tests.cluster.scheduling import Engine


def test_a_row_table_may_have_more_entries_than_32_bits_can_number():
    rows, length, last = 4096, 1 << 20, np.array([4095])
    table, kv = RowTable(torch.device("cpu"), 1, 1), PagedKV(PLATFORMS["cpu"], 1 << 16, rows, length)
    table.tokens = torch.empty(rows, length + 1, device="meta")
    work = Work(last, np.array([1]), np.array([8]), np.array([True]))
    assert lay_out(work, size_of(work), table, kv, [])[0].tolist() == [4095 * (length + 1) + 7]


@pytest.mark.parametrize(
    ("groups", "prompts", "is_long"),
    [
        (1, [SHORT_KEYS - 9], False),
        (1, [SHORT_KEYS], True),
        (1, [5, 6], True),
        (3, [5, 6], False),
        (2, [5, 3000], True),
    ],
)
def test_all_groups_take_the_short_graph_if_each_has_a_lone_token_with_few_keys(groups, prompts, is_long, monkeypatch):
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    engine, graphs = Engine(groups=groups, pages=1000, budget=4096), Graphs(graph_sizes(4, 64), torch.empty(0))
    for length in prompts:
        engine.submit([length] * length, max_tokens=5)
    engine.schedule()
    for step in engine.schedule():
        work = RowTable(torch.device("cpu"), engine.capacity.max_num_seqs, 1).advance(step)
        assert graphs.fitting(size_of(work)).is_long == is_long
