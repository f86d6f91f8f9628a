"""Media through the scheduler, the choice of an engine, and a replay."""

from moeray.cluster.groups import Groups
from moeray.messages import Media, Sampling, Submit
from tests.cluster.fake_fleet import Fleet, in_a_loop, tokens
from tests.cluster.fake_runner import FakeRunner, capacity, expected_output

PROMPT = [1] * 20


def picture(digest, length=18):
    return [Media(1, length, (1, 32, 32 * length), b"pixels", digest)]


def first_steps(warm, submits):
    """Once `warm` has ended."""
    sizes = capacity(pages=99, rows=8, budget=32)
    scheduler, runner = Groups(sizes, 1), FakeRunner(sizes)
    for own in warm, submits:
        scheduler.take(b"", own)
        steps = []
        while due := scheduler.schedule():
            steps += due
            scheduler.apply(map(runner.run, due))
    return steps


def test_a_hit_inside_an_image_pays_for_all_of_it():
    submits = [
        Submit(id=id, prompt=PROMPT, media=picture(bytes([id])), sampling=Sampling(max_tokens=1)) for id in range(4)
    ]
    assert [step.counts for step in first_steps(submits, submits)] == [[4, 4], [4, 4]]


def test_pixels_that_a_hit_covers_are_not_sent_to_the_ranks():
    submits = [Submit(id=0, prompt=PROMPT, media=picture(b"a", 8), sampling=Sampling(max_tokens=1))]
    for warm, pixels in ([], b"pixels"), (submits, b""):
        assert first_steps(warm, submits)[0].admissions[0].media[0].pixels == pixels


@in_a_loop
async def test_a_picture_goes_to_the_engine_that_has_seen_it():
    fleet = Fleet(engines=2)
    for digests, cached in ((b"a", b"b"), 0), ((b"b", b"a"), 16):
        streams = [fleet.client.submit(PROMPT, Sampling(max_tokens=2), media=picture(own)) for own in digests]
        await fleet.step()
        assert fleet.sequences() == [1, 1]
        assert [updates[0].cached_tokens for updates in await fleet.finish(*streams)] == [cached] * 2


@in_a_loop
async def test_a_replay_carries_the_pixels_again():
    fleet, sampling, admitted = Fleet(), Sampling(max_tokens=20), []
    stream = fleet.client.submit(PROMPT, sampling, media=picture(b"a"))
    await fleet.step(5)
    fleet.crash()
    run = (runner := fleet.engines["0"].runner).run
    runner.run = lambda step: admitted.extend(step.admissions) or run(step)
    assert tokens(*await fleet.finish(stream)) == expected_output(PROMPT, sampling)
    assert [(own.media, len(own.tokens) > len(PROMPT)) for own in admitted] == [(picture(b"a"), True)]
