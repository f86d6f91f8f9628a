"""Features work together, or are refused at start by name. Run it with -s to see each combination and its errors.

The slow test takes its seeds from the environment, as in COMBINATION_SEEDS=160:320, or 0:160:4 for every fourth.
"""

import math
import os
import random
from statistics import median

import pytest

from moeray.errors import StartupError
from tests.devices import ON_GPU
from tests.workers.combinations import drawing
from tests.workers.combinations.engine import Engine
from tests.workers.combinations.plain import USUAL_TRIES, Plain
from tests.workers.combinations.settings import Checkpoints, config_of, stored_numbers
from tests.workers.combinations.traffic import END, Traffic

SEEDS = range(*map(int, os.environ.get("COMBINATION_SEEDS", f"0:{drawing.SWEEP}").split(":")))
CROWDED = dict.fromkeys(["grammar", "prefix", "preemption", "spill"], True) | {
    "dtype": "float32", "deterministic": False, "budget": 32,
}  # fmt: skip
QUICK = [
    {"layout": "one", "family": "qwen3_5_moe", "drafter": "mtp", "weights": "plain", "images": True},
    {"layout": "tp2", "family": "qwen3_moe", "drafter": "dflash", "weights": "plain", "experts": "cut"},
    {"layout": "dp2", "family": "deepseek_v3", "drafter": "ngram", "weights": "block_fp8", "experts": "balanced"},
]
MOST_ROUNDS = 4


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    return Checkpoints(tmp_path_factory.mktemp("combinations"))


@pytest.mark.parametrize("seed", range(len(QUICK)))
def test_many_features_at_once_match_the_plain_run(seed, saved, pool):
    check(drawing.combination_with(CROWDED | QUICK[seed], seed), seed, saved, pool)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, id=f"{seed}{'-refused' * drawing.is_refused(seed)}") for seed in SEEDS]
)
@pytest.mark.slow
def test_a_combination_matches_the_plain_run_or_is_refused(seed, saved, pool):
    check(drawing.combination(seed), seed, saved, pool)


def check(drawn, seed, saved, pool):
    features = (axis if own is True else f"{axis}={own}" for axis, own in drawn._asdict().items() if own)
    print(f"\nSeed {seed}:", *features)
    rng = random.Random(seed)
    pool.grow(math.prod(drawing.LAYOUTS[drawn.layout]))  # they start while the checkpoint is written
    if refusals := drawing.refusals_of(drawn._asdict()):
        with (
            pytest.raises((ValueError, StartupError), match=refusals[0]),
            Engine(pool, config_of(drawn, saved, rng), rng),
        ):
            pass
        return

    traffic, submits, cancelled = Traffic(drawn, rng.getrandbits(32)), [], []
    with Engine(pool, config_of(drawn, saved, rng), rng) as engine:
        for _ in range(MOST_ROUNDS):
            run_round(drawn, engine, traffic, submits, cancelled)
            if not missing(drawn, engine):
                break
        if drawn.deterministic:
            check_bits(engine, traffic, [own for own in submits if own.sampling.logprobs and own not in cancelled])

    rounding = "fp8" if ON_GPU and "fp8" in drawn.weights else drawn.dtype  # of activations
    plain, verdicts = Plain(stored_numbers(drawn, saved), rounding, max(own.fp8_group for own in engine.records)), []
    for submit in submits:
        updates = engine.updates[submit.id]
        try:
            check_ending(submit, engine.output(submit), updates, submit in cancelled)
            verdicts += [plain.judge(submit, updates)] if updates else []
        except AssertionError as failure:
            failure.add_note(f"In sequence {submit.id}, after {len(submit.prompt)} prompt tokens: {submit.sampling}")
            raise
    errors, tries = zip(*verdicts, strict=True)
    print(f"{len(errors)} sequences; errors: median {median(errors):.1e}, most {max(errors):.1e}; nudges: {max(tries)}")
    assert median(tries) <= USUAL_TRIES, f"only rare roundings explain most sequences' errors: {verdicts}"

    assert not missing(drawn, engine), "these never happened"
    assert {own.replays > 0 for own in engine.records} == {drawn.graphs}
    assert any(own.loans for own in engine.records) == drawn.context or drawn.graphs  # a graph shares no prompt
    assert any(own.rebalances for own in engine.records) == (drawn.experts == "balanced")
    assert any(cache.dtype.itemsize == 1 for cache in plain.runner.kv.paged) == (drawn.kv != "auto")
    assert plain.is_quantized == (drawn.weights != "plain")


def run_round(drawn, engine, traffic, submits, cancelled):
    """A crowd, then what evicts its pages, then requests that want those again."""
    *crowd, doomed = traffic.crowd()
    engine.run([*crowd, doomed], cancelled=[doomed])
    rivals = traffic.rivals() if drawn.preemption and not engine.scheduler.stats.preemptions else []
    engine.run(rivals)
    evicting = traffic.long_prompts(engine.capacity.pages) if drawn.spill and not rivals else []
    engine.run(evicting)
    lone = traffic.long_prompts(1) if drawn.context else []  # the other groups are free to help
    engine.run(lone)
    later = [traffic.next_turn(own, engine.output(own)) for own in crowd[1:4]]
    later += [traffic.resumed(own, engine.output(own)) for own in crowd[2:4]]
    engine.run(later)
    submits += [*crowd, doomed, *rivals, *evicting, *lone, *later]
    cancelled.append(doomed)


def missing(drawn, engine):
    """What the combination asks for, and the scheduler has not yet counted."""
    stats, drafts = engine.scheduler.stats, drawn.drafter != "none"
    counts = {
        "a preemption": (drawn.preemption, stats.preemptions),
        "a prefix hit": (drawn.prefix, stats.prefix_hit_tokens),
        "a return from the host": (drawn.spill, stats.restored_tokens),
        "an accepted draft": (drafts, stats.accepted_tokens),
        "a rejected draft": (drafts, stats.draft_tokens - stats.accepted_tokens),
    }
    return [name for name, (is_drawn, count) in counts.items() if is_drawn and not count]


def check_bits(engine, traffic, submits):
    """Alone, with no prefix hit and no preemption, a request gives the very same bits."""
    for submit in submits[1:4]:
        engine.run([again := traffic.afresh(submit)])
        first, second = (
            [entry for update in engine.updates[own.id] for entry in (update.prompt_logprobs or []) + update.logprobs]
            for own in (submit, again)
        )
        is_same = first == second  # pytest would take minutes to show the difference
        assert is_same, f"sequence {submit.id} has other bits when it runs alone"


def check_ending(submit, output, updates, is_cancelled):
    reason = "stop" if END in output else "length" if len(output) == submit.sampling.max_tokens else None
    assert not any(update.error for update in updates)
    assert END not in output[:-1] and len(output) <= submit.sampling.max_tokens and (reason or is_cancelled)
    assert [update.finish_reason for update in updates] == [*[None] * (len(updates) - 1), reason][: len(updates)]


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="most of a GPU's seeds have one rank")
def test_a_sweep_has_every_pair_of_features_and_every_refusal():
    every = drawing.sweep(0)
    covered = set().union(*(drawing.pairs_of(drawn) for drawn in every if not drawing.refusals_of(drawn)))
    assert covered == set(drawing.working_pairs())
    assert {words for drawn in every for words in drawing.refusals_of(drawn)} == set(drawing.REFUSALS)
