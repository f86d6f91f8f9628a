import numpy as np
import pytest
import torch

from moeray.kernels.attention_plan import SHORT_KEYS
from moeray.kernels.platform import PLATFORMS
from moeray.workers.batch import lay_out, size_of
from moeray.workers.graphs import Graphs, graph_sizes
from moeray.workers.kv import PagedKV
from moeray.workers.rows import RowTable, Work


def test_a_row_table_may_have_more_entries_than_32_bits_can_number():
    rows, length, last = 4096, 1 << 20, np.array([4095])
    table, kv = RowTable(torch.device("cpu"), 1, 1), PagedKV(PLATFORMS["cpu"], 1 << 16, rows, length)
    table.tokens = torch.empty(rows, length + 1, device="meta")
    work = Work(last, np.array([1]), np.array([8]), np.array([True]))
    assert lay_out(work, size_of(work), table, kv, [])[0].tolist() == [4095 * (length + 1) + 7]


@pytest.mark.parametrize(("lengths", "is_long"), [([SHORT_KEYS], False), ([SHORT_KEYS + 1], True), ([5, 5], True)])
def test_only_a_lone_token_with_few_keys_takes_the_short_graph(lengths, is_long, monkeypatch):
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    ones = np.ones(len(lengths), int)
    work = Work(np.arange(len(lengths)), ones, np.array(lengths, int), ones > 0)
    assert Graphs(graph_sizes(4, 64), torch.empty(0)).fitting(size_of(work)).is_long == is_long
