"""What `helm template` makes of good and bad values."""

import json

import pytest
import yaml

from moeray.serving.server_config import read_args
from tests.deploy.charts import CHART, EXAMPLES, EXTRAS, HELM, MODES, REQUIRED, helm, render
from tests.deploy.programs import need

MONITORING = {"monitoring": {"podMonitor": True, "rules": True, "dashboard": True}}


@pytest.fixture(autouse=True)
def programs():
    need("helm")


def serve_args(manifests):
    [application] = yaml.safe_load(manifests.serve_config)["applications"]
    return application["args"]


def selects(selector, pod):
    return selector.items() <= pod["metadata"]["labels"].items()


@pytest.mark.parametrize("mode", MODES)
def test_lint_passes_with_everything_on(mode):
    result = helm("lint", "--strict", CHART, values=REQUIRED | EXTRAS | MONITORING | {"mode": mode})
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(("example", "gpus"), list(zip(EXAMPLES, [1, 8, 16], strict=True)))
def test_example_asks_for_the_gpus_that_its_server_uses(example, gpus):
    manifests = render({}, "--values", example)
    workers = manifests.one("RayService")["spec"]["rayClusterConfig"]["workerGroupSpecs"][1]
    limits = workers["template"]["spec"]["containers"][0]["resources"]["limits"]
    [model] = read_args(serve_args(manifests)).models
    assert workers["replicas"] * limits["nvidia.com/gpu"] == model.engine.ranks == gpus


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"image": ""}, "build deploy/Dockerfile"),
        ({"model": ""}, "model is empty"),
        ({"parallel": {"tensor": 16}, "workers": {"nodes": 2, "gpusPerNode": 8}}, "group is on one node"),
        ({"parallel": {"tensor": 4, "data": 3}, "workers": {"nodes": 2, "gpusPerNode": 6}}, "takes 3 nodes of 6 GPUs"),
        ({"parallel": {"pipeline": 2}}, "engines.min=1 needs 2 GPUs"),
        ({"engines": {"max": 3}, "workers": {"maxNodes": 2}}, "raise workers.maxNodes"),
        ({"engines": {"min": 2, "max": 1}}, "is below engines.min"),
        ({"workers": {"nodes": 2, "maxNodes": 1}}, "is below workers.nodes"),
        ({"mode": "statefulset", "workers": {"maxNodes": 2}}, "needs KubeRay"),
        ({"mode": "statefulset", "upgrade": "blue-green"}, "needs KubeRay"),
        ({"options": {"api_key": "hunter2"}}, "use apiKey.secret"),
        ({"options": {"tensor_parallel_size": 2}}, "use parallel.tensor"),
        ({"gcsFaultTolerance": {"password": {"secret": "keys"}}}, "no redisAddress"),
        ({"parallel": {"tensor": 0}}, "tensor"),
        ({"workers": {"gpus": 8}}, "gpus"),
    ],
)
def test_values_that_cannot_work_are_refused_with_the_cause(values, cause):
    result = helm("template", CHART, values=REQUIRED | values)
    assert result.returncode != 0 and cause in result.stderr
    assert "hunter2" not in result.stderr


@pytest.mark.parametrize("mode", MODES)
def test_odd_text_reaches_the_server_unchanged_and_no_command(mode):
    odd = "on\n$(HOME) `id` '\" {{ x }}: #é\\"
    options = {"served_model_name": "yes", "chat_template": odd, "max_body_bytes": 100_000_000}
    manifests, plain = render({"mode": mode, "model": f"/{odd}", "options": options}), render({"mode": mode})
    args = serve_args(manifests)
    assert options.items() <= args.items() and args["models"][0]["model"] == f"/{odd}"
    for role, pod in manifests.pods.items():
        assert pod["spec"]["containers"][0]["command"] == plain.pods[role]["spec"]["containers"][0]["command"]


@pytest.mark.parametrize("mode", MODES)
def test_only_a_change_to_the_cluster_replaces_it(mode):
    def names(values):
        manifests = render({"mode": mode} | values)
        return {each["metadata"]["name"] for each in manifests.all("RayService") + manifests.all("StatefulSet")}

    before = names({})
    assert names({"service": {"port": 80}, "ingress": {"enabled": True}} | MONITORING) == before
    assert names({"image": "other:2"}).isdisjoint(before)
    assert names({"options": {"max_model_len": 1000}}).isdisjoint(before)


def test_blue_green_keeps_the_rayservice_and_changes_its_pods_even_for_a_new_option():
    old, new = (render({"upgrade": "blue-green", "options": {"max_model_len": length}}) for length in (1000, 2000))
    assert old.one("RayService")["metadata"] == new.one("RayService")["metadata"]
    assert new.one("RayService")["spec"]["upgradeStrategy"] == {"type": "NewCluster"}
    assert old.pods["head"] != new.pods["head"]


@pytest.mark.parametrize("mode", MODES)
def test_selectors_pick_the_pods_that_they_are_for(mode):
    manifests, other = render({"mode": mode} | MONITORING), render({"mode": mode}, release="other")

    def picked(selector):
        assert not any(selects(selector, pod) for pod in other.pods.values())
        return {role for role, pod in manifests.pods.items() if selects(selector, pod)}

    services = {each["spec"]["ports"][0]["name"]: picked(each["spec"]["selector"]) for each in manifests.all("Service")}
    assert services == {"http": {"router"}} | ({"gcs-server": {"head"}} if mode == "statefulset" else {})
    budgets = [picked(each["spec"]["selector"]["matchLabels"]) for each in manifests.all("PodDisruptionBudget")]
    assert budgets == [{"head"}, {"router"}, {"worker"}]
    assert picked(manifests.one("PodMonitor")["spec"]["selector"]["matchLabels"]) == set(manifests.pods)
    assert picked(manifests.one("NetworkPolicy")["spec"]["podSelector"]["matchLabels"]) == set(manifests.pods)


@pytest.mark.parametrize(("policy", "ports"), [({}, {8000, 8080}), ({"httpFrom": [{"podSelector": {}}]}, {8080})])
def test_strangers_reach_only_http_and_metrics(policy, ports):
    rules = render({"networkPolicy": policy}).one("NetworkPolicy")["spec"]["ingress"]
    assert {each["port"] for rule in rules if "from" not in rule for each in rule["ports"]} == ports


def test_packaged_chart_holds_the_rules_and_dashboard_of_deploy(tmp_path):
    assert helm("package", CHART, "--destination", tmp_path).returncode == 0
    text = helm("template", *tmp_path.glob("*.tgz"), values=REQUIRED | MONITORING).stdout
    objects = {each["kind"]: each for each in yaml.safe_load_all(text)}
    source = HELM.parent / "deploy/monitoring"
    assert objects["PrometheusRule"]["spec"] == yaml.safe_load((source / "rules.yaml").read_text())
    assert json.loads(objects["ConfigMap"]["data"]["moeray.json"]) == json.loads(
        (source / "dashboard.json").read_text()
    )
