"""Several models behind one endpoint."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.serving.scripted import scripted_models

ODD = 'an "odd"\\name/2'


@pytest.fixture
def two(folder_of):
    with scripted_models({"m": (folder_of("qwen"), {}), ODD: (folder_of("plain"), {})}) as server:
        server.engines["m"].say("Hello")
        server.engines[ODD].say("Paris")
        yield server


def ask(server, model):
    return server.http.post("/v1/completions", json={"model": model, "prompt": "1"})


def test_a_request_goes_to_the_model_that_it_names_or_to_the_first(two):
    assert [ask(two, model).json()["choices"][0]["text"] for model in (ODD, "m", None)] == ["Paris", "Hello", "Hello"]
    assert two.openai.responses.create(model=ODD, input="Hi").output_text == "Paris"
    assert two.engines[ODD].prompt == "[user] Hi"
    assert [model.id for model in two.openai.models.list()] == ["m", ODD]
    unknown = ask(two, "other")
    assert unknown.status_code == 404 and f"'m' or {ODD!r}" in unknown.json()["error"]["message"]


def test_other_names_go_to_the_model_that_accepts_any(folder_of):
    models = {"m": (folder_of("qwen"), {}), "any": (folder_of("qwen"), {"accept_any_model": True})}
    with scripted_models(models) as server:
        assert [ask(server, model).json()["model"] for model in ("m", "other")] == ["m", "any"]


def test_a_model_that_fails_leaves_the_other_serving_and_each_has_its_own_metrics(two):
    two.engines[ODD].client.disconnect("a worker died")
    assert [ask(two, model).status_code for model in ("m", ODD)] == [200, 503]
    assert two.http.get("/health").json() == {"status": "ready", "models": {"m": "ready", ODD: "unavailable"}}
    families = list(text_string_to_metric_families(two.http.get("/metrics").text))
    assert len({family.name for family in families}) == len(families)
    counted = {(s.name, s.labels["model_name"]) for family in families for s in family.samples if s.value}
    for name, model, other in (("moeray:request_errors_total", ODD, "m"), ("vllm:prompt_tokens_total", "m", ODD)):
        assert (name, model) in counted and (name, other) not in counted
