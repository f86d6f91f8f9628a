import asyncio
from types import SimpleNamespace

from moeray.cluster.client import EngineClient
from moeray.messages import GRAMMAR_COMPILED, GRAMMAR_PENDING, Report, Sampling, Stats, Update
from moeray.serving.generation.compile_ahead import compile_ahead
from tests.serving.scripted import CAPACITY


def test_a_request_waits_until_the_slowest_engine_has_compiled_its_grammar():
    client, probes = EngineClient(CAPACITY), []

    def engine(name, pending):
        def send(orders):
            probes.append(name)
            answer = GRAMMAR_PENDING if probes.count(name) <= pending else GRAMMAR_COMPILED
            client.deliver(Report([Update(order.id, [], "error", error=answer) for order in orders], Stats()), name)

        client.connect(SimpleNamespace(send=send), name)

    engine("0", pending=0)
    engine("1", pending=2)
    prompt = SimpleNamespace(sampling=Sampling(max_tokens=1, grammar="g"), compile_seconds=0.01)
    asyncio.run(compile_ahead(client, [prompt]))
    assert sorted(probes) == ["0"] * 3 + ["1"] * 3
