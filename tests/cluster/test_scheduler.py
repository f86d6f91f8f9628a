import random

import pytest

from moeray.cluster.waiting import WAVE_STEPS
from moeray.messages import Cancel, Sampling
from tests.cases import slow_but
from tests.cluster.fake_runner import POISON, expected_output, expected_prompt_logprobs
from tests.cluster.scheduling import ROUTERS, Engine, force_lengths


def random_request(engine, rng, stems):
    context = engine.capacity.max_model_len
    prompt = rng.choice(stems)[: rng.randint(0, rng.choice([5, 40]))] + rng.choices(range(3), k=rng.randint(1, 6))
    prompt = prompt[: context - 1]
    if rng.random() < 0.05:
        prompt[rng.randrange(len(prompt))] = POISON
    sampling = {
        "max_tokens": rng.randint(1, min(30, context - len(prompt))),
        "seed": rng.randrange(2),
        "stop_token_ids": rng.choice([[], [0], [1, 2]]),
        "logprobs": rng.choice([None, 0]),
        "prompt_logprobs": rng.choice([None, None, 0]),
    }
    output = expected_output(prompt, Sampling(**sampling))
    return engine.submit(
        prompt,
        router=(router := rng.choice(ROUTERS)),
        output=output[: rng.randrange(len(output))] if rng.random() < 0.1 else [],
        priority=rng.choice([0, 0, 0, -1, 1]),
        cache_salt=rng.choice(["", "", "tenant"]),
        marks=rng.choices(range(len(prompt) + 1), k=rng.randrange(3)),
        **sampling,
    ), router


@pytest.mark.parametrize("seeds", slow_but([range(100), range(100, 300)], range(100)), ids=str)
def test_random_traffic_gives_right_outputs_and_loses_no_page(seeds):
    preemptions = hits = accepted = 0
    for seed in seeds:
        rng = random.Random(seed)
        engine = Engine(
            prefix_caching=rng.random() < 0.8,
            pages=rng.choice([2, 6, 12, 20, 30]),
            page_size=rng.choice([1, 2, 2, 4, 8]),
            rows=(rows := rng.choice([1, 3, 8, 8])),
            slots=rng.choice([0, 0, rows, rows + 2, 30]),
            budget=rng.choice([1, 2, 7, 16, 100]),
            groups=rng.choice([1, 1, 2, 3]),
            stages=(stages := rng.choice([1, 1, 1, 2, 4])),
            short=rng.choice([0, 4]),
            drafts=rng.choice([0, 1, 3, 5]) if stages == 1 else 0,
        )
        force_lengths(engine.scheduler, engine.capacity, rng)
        stems = [rng.choices(range(3), k=40) for _ in range(2)]
        requests, cancelled = [], set()
        for _ in range(200):
            move = rng.random()
            if move < 0.15:
                requests.append(random_request(engine, rng, stems))
            elif move < 0.19 and requests:
                submit, router = rng.choice(requests[-6:])
                engine.scheduler.take(router, [Cancel(submit.id)])
                cancelled.add(submit.id)
            elif move < 0.193:
                engine.scheduler.drop(b"b")
                cancelled.update(submit.id for submit, router in requests if router == b"b")
            elif move < 0.65:
                engine.schedule()
            else:
                engine.apply(report=move < 0.9)
        engine.drain()

        for submit, _ in requests:
            updates = engine.updates[submit.id]
            if submit.id not in engine.finished:
                assert submit.id in cancelled, f"seed {seed}"
                so_far = submit.output + engine.output(submit)
                assert so_far == expected_output(submit.prompt, submit.sampling)[: len(so_far)], f"seed {seed}"
            elif POISON in submit.prompt:
                assert [(update.finish_reason, update.error) for update in updates] == [("error", "poisoned")]
            else:
                assert engine.is_right(submit), f"seed {seed}"
                stopped = updates[-1].tokens[-1] in submit.sampling.stop_token_ids
                assert updates[-1].finish_reason == ("stop" if stopped else "length")
                scores = expected_prompt_logprobs([*submit.prompt, *submit.output, *engine.output(submit)])
                wanted = [None if submit.sampling.logprobs is None else [entry] for entry in scores]
                assert [update.logprobs for update in updates] == wanted[-len(updates) :], f"seed {seed}"
                if submit.sampling.prompt_logprobs is not None and not submit.output:
                    assert updates[0].prompt_logprobs == expected_prompt_logprobs(submit.prompt), f"seed {seed}"
        preemptions += engine.scheduler.stats.preemptions
        hits += engine.scheduler.stats.prefix_hit_tokens
        accepted += engine.scheduler.stats.accepted_tokens
    assert preemptions > 20 and hits > 1000 and accepted > 300, "the traffic is too gentle to show anything"


def test_two_steps_are_in_flight_and_none_goes_past_max_tokens():
    engine = Engine()
    engine.submit(range(5), max_tokens=3)
    assert [step.counts for (step,) in iter(engine.schedule, None)] == [[5], [1]]
    engine.apply()
    assert engine.schedule()[0].counts == [1]
    engine.apply()
    assert engine.schedule() is None


def test_drafts_are_counted_and_stop_short_of_max_tokens():
    engine = Engine(drafts=3)
    force_lengths(engine.scheduler, engine.capacity)
    submit = engine.submit(range(5), max_tokens=60)
    engine.drain()
    stats = engine.scheduler.stats
    assert engine.is_right(submit) and stats.generated_tokens == 60 == stats.steps + stats.accepted_tokens
    assert 0 < stats.accepted_tokens < stats.draft_tokens == 3 * stats.draft_rounds


def test_a_third_step_is_in_flight_behind_two_short_ones():
    engine = Engine(short=4)
    engine.submit(range(5), max_tokens=9)
    assert [step.counts for (step,) in iter(engine.schedule, None)] == [[5], [1]]
    engine.apply()
    assert [step.counts for (step,) in iter(engine.schedule, None)] == [[1], [1]]


@pytest.mark.parametrize("budget", [16, 1000])
def test_sequences_of_one_request_compute_its_prompt_once(budget):
    engine = Engine(budget=budget)
    siblings = [engine.submit(range(41), max_tokens=1, index=index) for index in range(4)]
    engine.drain()
    assert engine.runners[0].tokens_computed == 41 + 3
    assert [engine.updates[sibling.id][0].cached_tokens for sibling in siblings] == [0, 40, 40, 40]
    assert all(map(engine.is_right, siblings))


def test_next_turn_reuses_the_pages_of_the_reply():
    engine = Engine()
    first = engine.submit(range(3), max_tokens=10)
    engine.drain()
    second = engine.submit([*first.prompt, *engine.output(first), 7])
    engine.drain()
    assert engine.updates[second.id][0].cached_tokens == 12


def cached_tokens(engine, prompt, **options):
    submit = engine.submit(prompt, max_tokens=1, **options)
    engine.drain()
    return engine.updates[submit.id][0].cached_tokens


def test_a_long_reply_inside_one_page_is_whole_when_the_next_turn_looks_for_it():
    engine = Engine(pages=4, page_size=512)
    first = engine.submit(range(3), max_tokens=600)
    engine.drain()
    assert engine.is_right(first)
    assert cached_tokens(engine, [*first.prompt, *engine.output(first)]) == 512


def test_salts_keep_prefixes_apart():
    engine = Engine()
    assert [cached_tokens(engine, range(9), cache_salt=salt) for salt in ("x", "y", "", "x")] == [0, 0, 0, 8]


def test_least_recently_used_prefix_is_evicted_first():
    engine = Engine(pages=5)
    a, b, c = ([token] * 9 for token in (1, 2, 3))
    assert [cached_tokens(engine, prompt) for prompt in (a, b, a, c, a, b)] == [0, 0, 8, 0, 8, 0]


def test_pages_of_a_failed_sequence_are_not_reused():
    engine = Engine()
    engine.submit([*range(8), POISON])
    engine.drain()
    assert cached_tokens(engine, range(9)) == 0


def test_lower_priority_number_runs_first():
    engine = Engine(rows=1)
    submits = [engine.submit(range(3), priority=priority) for priority in (1, 0, -1, 0)]
    engine.drain()
    assert engine.finished == [submits[index].id for index in (2, 1, 3, 0)]


def test_the_first_token_tells_the_time_in_the_queue():
    engine = Engine(rows=1)
    first, second = engine.submit([1]), engine.submit([2])
    engine.drain()
    [ahead, *rest], [behind, *_] = ([u.queue_seconds for u in engine.updates[s.id]] for s in (first, second))
    assert ahead > 0 and behind > 0 and rest == [None] * 3


def test_a_probe_counts_as_no_prompt():
    engine = Engine()
    engine.submit([0], max_tokens=1, compile_only=True)
    engine.drain()
    assert (engine.scheduler.stats.prompt_tokens, engine.scheduler.stats.prefix_queried_tokens) == (0, 0)


def test_longer_sequence_overtakes_only_its_own_wave():
    engine = Engine(rows=1)
    blocker = engine.submit([1], max_tokens=2 * WAVE_STEPS)
    short, long = engine.submit([2], max_tokens=2), engine.submit([3], max_tokens=9)
    for _ in range(WAVE_STEPS):
        engine.step()
    late = engine.submit([4], max_tokens=20)
    engine.drain()
    assert engine.finished == [blocker.id, long.id, short.id, late.id]


def test_preemption_spares_the_urgent_sequence_and_changes_no_token():
    engine = Engine(pages=6)
    patient = engine.submit([1] * 4, max_tokens=16)
    engine.step()
    urgent = engine.submit([2] * 4, max_tokens=16, priority=-1)
    engine.drain()
    assert engine.scheduler.stats.preemptions == 1
    assert engine.finished == [urgent.id, patient.id]
    assert engine.is_right(patient) and engine.is_right(urgent)


def test_prompt_logprobs_survive_a_preemption_between_chunks():
    engine = Engine(pages=12, budget=3)
    engine.submit([1] * 2, max_tokens=30, priority=-1)
    scored = engine.submit(range(40), max_tokens=1, prompt_logprobs=0)
    while not engine.scheduler.stats.preemptions:
        engine.step()
    assert not engine.updates[scored.id]
    engine.drain()
    assert engine.updates[scored.id][0].prompt_logprobs == expected_prompt_logprobs(scored.prompt)


def test_huge_prompts_neither_stall_a_stream_nor_hold_up_a_short_request():
    engine = Engine(pages=256, budget=16)
    stream = engine.submit([1], max_tokens=100)
    engine.step()
    huge = [engine.submit([token] * 300) for token in (2, 3)]
    engine.step()
    short = engine.submit([4] * 5, max_tokens=2)
    for _ in range(4):
        engine.step()
    assert engine.finished == [short.id]
    assert len(engine.output(stream)) == 6
    engine.drain()
    assert all(map(engine.is_right, huge))


def test_flood_of_short_requests_does_not_starve_a_huge_prompt():
    engine = Engine(pages=100, budget=16, prefix_caching=False)
    huge = engine.submit([2] * 300, max_tokens=1)
    for _ in range(300 // 8 + 2):
        engine.step()
        for _ in range(8):
            engine.submit([1] * 2, max_tokens=1)
    assert huge.id in engine.finished


@pytest.mark.parametrize(("prompt", "max_tokens"), [([], 1), ([1], 0), ([1] * 250, 7)])
def test_sequence_that_could_never_run_fails_alone(prompt, max_tokens):
    engine = Engine()
    bad, good = engine.submit(prompt, max_tokens), engine.submit([1])
    engine.drain()
    assert engine.updates[bad.id][0].finish_reason == "error"
    assert engine.is_right(good)
