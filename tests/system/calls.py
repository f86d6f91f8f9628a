"""What the system tests ask of a running server."""

import contextlib
import json

import httpx
from prometheus_client.parser import text_string_to_metric_families

# With these flags a tiny model's reply can go on for as long as a test needs it to.
LONG_CONTEXT = ("--hf-overrides", '{"max_position_embeddings": 32768}', "--max-model-len", "32768")
# Making a client takes 70 ms. Each call has a connection of its own, and so reaches any router.
POLLING = httpx.Client(timeout=120, trust_env=False, headers={"Connection": "close"})


def complete(url, model, **fields):
    body = {"model": model, "prompt": [5, 6, 7], "max_tokens": 8, "temperature": 0, "ignore_eos": True} | fields
    reply = httpx.post(f"{url}/v1/completions", json=body, timeout=300, trust_env=False)
    assert reply.status_code == 200, reply.text
    return reply.json()


@contextlib.contextmanager
def stream(server, max_tokens):
    """Yields the events of a reply, once the first has come. Leaving closes the connection."""
    body = {"model": server.model, "prompt": [5], "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
    with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=120, trust_env=False) as reply:
        assert reply.status_code == 200
        events = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {"))
        next(events)
        yield events


def endless_stream(server):
    return stream(server, 32_000)


def health(server):
    try:
        return POLLING.get(f"{server.url}/health").status_code
    except httpx.TransportError:
        return None


def metric(server, name):
    return metrics(server, name)[0]


def metrics(server, name):
    families = text_string_to_metric_families(POLLING.get(f"{server.url}/metrics").text)
    return [sample.value for family in families for sample in family.samples if sample.name == name]
