import pytest
import torch

from moeray.kernels.dispatch import Format, pack, pack_reference, unpack, unpack_reference
from moeray.kernels.gate import gate, gate_reference
from tests.devices import assert_close

COPIES = [[1, 4, 0, 0], [3, 0, 3, 5], [1, 2, 0, 0], [1, 1, 0, 0]]  # expert 1 is in slots 0, 3 and 5


@pytest.mark.parametrize(("width", "fp8_group"), [(200, 0), (384, 128), (96, 32)])
@pytest.mark.parametrize("own", [range(7), range(4, 9), range(8, 10)], ids=["all", "past_the_end", "none"])
def test_packing_and_unpacking_match_their_references(dtype, width, fp8_group, own):
    x, weights, experts = torch.randn(7, width, dtype=dtype), torch.rand(7, 3), torch.rand(7, 4).topk(3).indices.int()
    experts[5] = -1
    format, copies = Format(width, 3, dtype, fp8_group), torch.tensor(COPIES, dtype=torch.int32)
    loads, expected_loads = torch.ones(2, 4, dtype=torch.int64)
    actual = unpack(pack(x, experts, weights, copies, own, 2, format), 2, loads, format)
    expected = unpack_reference(pack_reference(x, experts, weights, copies, own, 2, format), 2, expected_loads, format)
    assert torch.equal(actual[1], expected[1]) and torch.equal(actual[2], expected[2])
    assert torch.equal(loads, expected_loads)
    if (wanted := (expected[1] >= 0).any(1)).any():
        assert_close(actual[0][wanted], expected[0][wanted], 1e-2 if fp8_group else None)


def test_tokens_take_an_experts_copies_in_turn():
    format, copies = Format(128, 1, torch.float32, 128), torch.tensor(COPIES, dtype=torch.int32)
    messages = pack(
        torch.ones(4, 128), torch.ones(4, 1, dtype=torch.int32), torch.ones(4, 1), copies, range(4), 1, format
    )
    assert format.views(messages)[2].flatten().tolist() == [3, 5, 0, 3]
    assert messages.shape == (4, 128 + 16), "a value takes one byte"


def test_gate_matches_its_reference(dtype):
    y, x, weight = (
        torch.randn(3, 200, dtype=dtype),
        torch.randn(3, 200, dtype=dtype),
        torch.randn(1, 200, dtype=dtype) / 9,
    )
    assert_close(gate(y, x, weight), gate_reference(y, x, weight))
