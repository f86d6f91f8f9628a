"""Which group a sequence goes to, and how steps fill a pipeline. test_scheduler.py has the random traffic."""

import pytest

from tests.cluster.scheduling import Engine


def admitted(steps):
    return [[admission.tokens for admission in step.admissions] for step in steps]


def test_a_burst_is_spread_evenly_and_every_group_is_told_the_largest_size():
    engine = Engine(groups=3)
    for length in 5, 1, 2, 1, 1:
        engine.submit([length] * length)
    steps = engine.schedule()
    assert [step.counts for step in steps] == [[5, 1], [1, 1], [2]]
    assert {step.padded for step in steps} == {(6, 2, 1)}


def test_an_idle_group_gets_an_empty_step():
    engine = Engine(groups=2)
    engine.submit([1, 2, 3])
    assert [(step.rows, step.padded) for step in engine.schedule()] == [([0], (3, 0, 1)), ([], (3, 0, 1))]


@pytest.mark.parametrize(("length", "follows"), [(100, True), (20, False)])
def test_a_sequence_follows_its_prefix_to_a_busier_group_only_if_it_is_long(length, follows):
    engine = Engine(groups=2, pages=200)
    engine.submit([1] * length, max_tokens=200)
    for _ in range(5):
        engine.step()
    second = engine.submit([1] * length + [2])
    engine.drain()
    assert engine.updates[second.id][0].cached_tokens == (length if follows else 0)


def test_a_group_with_no_queue_takes_what_a_full_group_cannot_start():
    engine = Engine(groups=2, rows=1)
    long, short, behind_long = (engine.submit([1], max_tokens=count) for count in (50, 2, 3))
    engine.drain()
    assert engine.finished == [short.id, behind_long.id, long.id]


def test_a_grammar_probe_reaches_every_group_and_is_answered_once():
    engine = Engine(groups=3)
    probe = engine.submit([0], max_tokens=1, compile_only=True)
    assert admitted(engine.schedule()) == [[[0]]] * 3
    engine.drain()
    assert list(engine.updates) == [probe.id] and len(engine.updates[probe.id]) == 1


@pytest.mark.parametrize(("groups", "stages"), [(1, 2), (1, 4), (2, 3)])
def test_streams_are_shared_out_so_that_no_stage_waits(groups, stages):
    engine = Engine(groups=groups, stages=stages, rows=12)
    submits = [engine.submit([1], max_tokens=30) for _ in range(12 * groups)]
    for _ in range(2 * stages):
        engine.step()
    for _ in range(20):
        assert engine.schedule() and not engine.schedule()
        assert len(engine.steps) == stages + 1
        for group in range(groups):
            rows = [row for steps in list(engine.steps)[1:] for row in steps[group].rows]
            assert sorted(rows) == list(range(12)), "a stream is in one stage at a time, and none is left out"
        engine.apply()
    engine.drain()
    assert all(map(engine.is_right, submits))


def test_the_chunks_of_one_prompt_fill_the_stages():
    engine = Engine(stages=3, budget=8)
    engine.submit(range(40))
    assert [step.counts for (step,) in iter(engine.schedule, None)] == [[8]] * 4
