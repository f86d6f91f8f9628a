import asyncio
import dataclasses

import pytest
import zmq

from moeray.cluster.channel import HELLO, Listener, RankLink, RouterLink, decode_result, encode
from moeray.messages import Report, Stats, Step, StepResult


@pytest.fixture
def listener():
    listener = Listener("127.0.0.1")
    listener.socket.rcvtimeo = 20_000
    yield listener
    listener.close()


def test_rank_with_the_secret_gets_steps_and_sends_results(listener):
    assert listener.endpoint.address.startswith("tcp://127.0.0.1:")
    link = RankLink(listener.endpoint, rank=3)
    peer, hello = listener.socket.recv_multipart()
    assert hello == b"3"
    assert link.receive(wait=False) is None
    listener.send(peer, encode(Step([3], [1])))
    assert link.receive(wait=True) == Step([3], [1])
    link.send(StepResult({3: 7}))
    assert decode_result(listener.socket.recv_multipart()[1]) == StepResult({3: 7})


@pytest.mark.parametrize("key", ["another", "none"])
def test_peer_without_the_secret_is_refused(listener, key):
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        with stranger.get_monitor_socket(zmq.EVENT_DISCONNECTED) as refusals:
            if key == "another":
                dataclasses.replace(listener.endpoint, secret_key=zmq.curve_keypair()[1]).connect(stranger)
            else:
                stranger.linger = 0
                stranger.connect(listener.endpoint.address)
                stranger.send(HELLO)
            assert refusals.poll(20_000)
            stranger.disable_monitor()
        assert list(listener.received()) == []


def test_secret_stays_out_of_logs(listener):
    assert listener.endpoint.secret_key.decode() not in repr(listener.endpoint)


def test_router_learns_that_its_scheduler_has_gone():
    async def follow():
        listener = Listener("127.0.0.1")
        link = RouterLink(listener.endpoint)
        peer, _ = listener.socket.recv_multipart()
        listener.send(peer, encode(Report([], Stats(running=2))))
        reports = []
        async for report in link.reports():
            reports.append(report)
            listener.close()
        return reports

    assert asyncio.run(follow()) == [Report([], Stats(running=2))]
