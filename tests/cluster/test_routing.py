"""Which engine a sequence goes to."""

import random

from moeray.cluster.roster import GONE_SECONDS, Roster
from moeray.cluster.status import EngineStatus, News
from moeray.messages import Sampling
from tests.cluster.fake_fleet import FakeEngine, Fleet, in_a_loop, tokens
from tests.cluster.fake_runner import expected_output


async def cached_tokens(fleet):
    """In 12 conversations of 5 turns, each turn through any router."""
    chance, cached = random.Random(0), 0
    histories = [[1] * 8 for _ in range(12)]
    for _ in range(5):
        chance.shuffle(histories)
        for history in histories:
            history += [chance.randrange(12) for _ in range(chance.randint(1, 9))]
        streams = [chance.choice(fleet.clients).submit(each.copy(), Sampling(max_tokens=9)) for each in histories]
        for history, updates in zip(histories, await fleet.finish(*streams), strict=True):
            history += tokens(updates)
            cached += updates[0].cached_tokens
        await fleet.step(2)
    return cached


@in_a_loop
async def test_conversations_through_any_router_find_their_prefix_as_in_one_big_engine():
    several = Fleet(engines=3, routers=3, pages=200)
    assert await cached_tokens(several) >= 0.9 * await cached_tokens(Fleet(pages=600, rows=24))
    assert sum(engine.scheduler.stats.generated_tokens > 0 for engine in several.engines.values()) > 1


@in_a_loop
async def test_a_popular_prefix_spreads_to_other_engines_under_load():
    fleet = Fleet(engines=2)
    for number in range(60):
        fleet.client.submit([1] * 16 + [number % 12], Sampling(max_tokens=50))
    await fleet.step()
    assert fleet.sequences() == [30, 30]


@in_a_loop
async def test_a_new_engine_takes_its_share_of_the_queue():
    fleet, sampling = Fleet(rows=4), Sampling(max_tokens=30)
    streams = [fleet.client.submit([token], sampling) for token in range(12)]
    await fleet.step(4)
    fleet.engines["1"] = FakeEngine(fleet.sizes)
    await fleet.step()
    assert fleet.sequences() == [6, 6]
    assert list(map(tokens, await fleet.finish(*streams))) == [expected_output([n], sampling) for n in range(12)]


@in_a_loop
async def test_load_counts_the_sequences_of_other_routers():
    fleet = Fleet(engines=2, routers=2)
    for _ in range(4):
        fleet.clients[0].submit([1], Sampling(max_tokens=50), engine="0")
    await fleet.step(3)
    for _ in range(4):
        fleet.clients[1].submit([1], Sampling(max_tokens=50))
    await fleet.step()
    assert fleet.sequences() == [4, 4]


@in_a_loop
async def test_a_prefix_under_another_salt_does_not_attract():
    fleet = Fleet(engines=2)
    for salt in "aab":
        fleet.client.submit([1] * 16, Sampling(max_tokens=50), cache_salt=salt)
    await fleet.step()
    assert fleet.sequences() == [2, 1]


def test_the_court_passes_on_when_its_router_falls_silent():
    now, engines = 0.0, {"0": EngineStatus(), "1": EngineStatus(endpoint="somewhere")}
    roster = Roster(lambda: now)
    roster.hear(News(router="first", has_suspects=True))
    for now, router in ((1, "first"), (GONE_SECONDS + 1, "second")):  # noqa: B007
        roster.hear(News(router="second", has_suspects=True))
        assert roster.court(engines) == ("1", router)
