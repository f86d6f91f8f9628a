import numpy as np
import pytest
import torch

from moeray.kernels import block_attention, drafts, look_back, lookup
from moeray.kernels.attention_plan import AttentionPlan, Geometry, PlanSize, plan_attention
from moeray.kernels.platform import platform_of
from tests.devices import DEVICE, assert_close


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def same_in_place(function, reference, *arguments):
    """Both change their arguments alike, and return the same. Returns the changed arguments and the result."""

    def copied(value):
        if isinstance(value, tuple):
            return type(value)(*map(copied, value))
        return value.clone() if isinstance(value, torch.Tensor) else value

    def comparable(value):
        if isinstance(value, tuple | list):
            return [comparable(part) for part in value if not isinstance(part, str)]
        return value

    ours, theirs = ([copied(value) for value in arguments] for _ in range(2))
    ours.append(function(*ours))
    theirs.append(reference(*theirs))
    torch.testing.assert_close(comparable(ours), comparable(theirs), atol=0, rtol=0)
    return ours


def test_tokens_move_along_their_rows_and_padding_stays():
    rows, positions, table = ints(1, 1, 0, 0), ints(14, 15, 3, -1), ints([4, 9], [7, 2])
    arguments = (33 * rows + positions.clamp(min=0)).long(), rows, positions, ints(0, 0, 0, 0), table, 16
    moved = same_in_place(drafts.move, drafts.move_reference, *arguments, ints(-2, -2, 0, 0), ints(5, 3))
    assert (moved[2].tolist(), moved[3].tolist()) == ([15, 16, 8, -1], [127, 32, 72, 0])


@pytest.mark.parametrize("size", [PlanSize(8, 4, 1), PlanSize(8, 0, 4)], ids=["splits", "tiles"])
def test_a_plan_reaches_the_true_positions(size):
    rows, counts, lengths = np.array([[0, 0, 1], [1, 1, 3], [200, 201, 9]])
    arrays = plan_attention(rows, counts, lengths, size, Geometry(4, 2, 32, 16, torch.float32), platform_of(DEVICE))
    plan, positions = AttentionPlan(*map(torch.tensor, arrays)), ints(206, 207, 6, 7, 8, -1, -1, -1)
    pieces = torch.cat(same_in_place(drafts.set_stops, drafts.set_stops_reference, positions, plan)[1][:2])
    assert [int(pieces[pieces[:, 0] == token, 4].max()) for token in range(3)] == [207, 208, 9]


def test_draws_are_located_and_keyed():
    places, keys = torch.tensor([5, 46, 39]), torch.tensor([-(2**63), 12345, 7])
    assert same_in_place(drafts.locate, drafts.locate_reference, places, keys, ints(2, 3), 40)[0].tolist() == [
        7,
        49,
        39,
    ]


def test_drafts_are_accepted_up_to_the_first_that_differs():
    table = ints(*[[0, 5, 6, 7, 0]] * 4)
    drawn, places = ints(9, 6, 7, 1, 5, 9, 7, 1, 5, 6, 7, 1, 5), torch.arange(20).view(4, 5)[:, 1:].flatten()[:13]
    spans = torch.tensor([[0, 4], [4, 4], [8, 4], [12, 1]])
    *_, table, totals, kept = same_in_place(
        drafts.accept, drafts.accept_reference, drawn, places, spans, table, ints(1, 1, 1, 1)
    )
    assert kept.tolist() == [9, -1, -1, -1, 5, 9, -1, -1, 5, 6, 7, 1, 5] and totals.tolist() == [1, 2, 4, 1]
    assert table[:3, 1:].tolist() == [[9, 6, 7, 0], [5, 9, 7, 0], [5, 6, 7, 1]]


def test_lookup_follows_the_latest_of_the_longest_matches():
    table = torch.randint(9, (5, 5000), dtype=torch.int32)
    table[0, :15], table[1, :5], table[2, :2] = (
        ints(1, 2, 7, 1, 2, 8, 9, 3, 2, 4, 5, 6, 0, 1, 2),
        ints(3, 4, 5, 4, 5),
        3,
    )
    table[2, 1] = 4
    positions = ints(13, 3, 0, 4990, -1)
    arguments = table.view(-1), torch.arange(5) * 5000 * (positions >= 0) + positions.clamp(min=0), positions, 3
    for lengths in range(3, 5), range(1, 5):
        found = lookup.look_up(*arguments, lengths)
        assert torch.equal(found, lookup.look_up_reference(*arguments, lengths))
    assert found.T[:3].tolist() == [[8, 9, 3], [4, 5, 4], [4, 4, 4]]


def test_each_token_gets_the_state_before_it_from_the_step_or_the_ring(dtype):
    latest = look_back.Latest(torch.zeros(3, 2, 40, dtype=dtype), torch.full((3, 2, 3), -1, dtype=torch.int32))
    steps = ([2, 2, 2, 1, 0, 0, 0], [0, 1, 2, 16, 4, 5, -1]), ([0, 2, 2, 1], [5, 3, 4, 17])
    for (rows, positions), expected in zip(steps, ([-1, 0, 1, -1, -1, 4, -1], [4, 2, 3, 16]), strict=True):
        rows, positions, hidden = ints(*rows), ints(*positions), torch.randn(len(rows), 40, dtype=dtype)
        arguments = hidden, rows, positions, positions + 100, positions + 200, latest
        *_, latest, (_, before) = same_in_place(look_back.look_back, look_back.look_back_reference, *arguments)
        assert before[0].tolist() == expected
    pair = hidden, torch.randn_like(hidden), torch.randn(80), 1e-6
    assert_close(look_back.join(*pair), look_back.join_reference(*pair))


@pytest.mark.parametrize(("window", "is_causal"), [(block_attention.NO_WINDOW, False), (21, True), (3, False)])
def test_blocks_attend_within_their_windows(dtype, window, is_causal):
    cache, table = torch.randn(12, 2, 2, 16, 32, dtype=dtype), torch.randperm(12).int().view(2, 6)
    rows, positions = ints(1, 0, 0).repeat_interleave(6), ints(*range(75, 81), *range(1, 7), *[-1] * 6)
    arguments = torch.randn(18, 6, 32, dtype=dtype)[:, :4], cache, table, rows, positions, 6, window, is_causal
    actual, expected = block_attention.attend_blocks(*arguments), block_attention.attend_blocks_reference(*arguments)
    assert_close(actual[:12], expected[:12])
