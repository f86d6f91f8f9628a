"""The chart against a real API server, with the controllers and the scheduler. There is no kubelet, and no KubeRay."""

import contextlib
import functools
import gzip
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.deploy.charts import CHART, EXAMPLES, EXTRAS, MODES, REQUIRED, Manifests, helm
from tests.deploy.hosts import SWITCH, Network
from tests.deploy.programs import need
from tests.servers import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

CONTROLLERS = "statefulset,serviceaccount,garbagecollector,disruption"
API_SERVER = f"""
    kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address={SWITCH}
    --cert-dir=. --token-auth-file=tokens --authorization-mode=RBAC --service-cluster-ip-range=10.96.0.0/16
    --service-account-key-file=key --service-account-signing-key-file=key --service-account-issuer=test
    --disable-admission-plugins=TaintNodesByCondition --allow-privileged
"""
KUBECONFIG = {
    "apiVersion": "v1",
    "kind": "Config",
    "current-context": "test",
    "clusters": [{"name": "test", "cluster": {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}}],
    "users": [{"name": "test", "user": {"token": "test"}}],
    "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
}


class Kubernetes:
    def __init__(self, network):
        self._network, self.namespace = network, "default"
        self.env = os.environ | {"KUBECONFIG": str(network.folder / "kubeconfig"), "HOME": str(network.folder)}

    def kubectl(self, *arguments, input=None, check=True):
        command = ["kubectl", f"--namespace={self.namespace}", *arguments]
        result = self._network.run(*command, input=input, env=self.env, capture_output=True, check=False)
        assert not check or result.returncode == 0, result.stderr
        return result

    def helm(self, *arguments, values=None):
        result = self._network.submit(helm, f"--namespace={self.namespace}", *arguments, values=values, env=self.env)
        assert result.result().returncode == 0, result.result().stderr
        assert "PodSecurity" not in result.result().stderr
        return result.result().stdout

    def get(self, kinds):
        found = self.kubectl("get", kinds, "--selector=app.kubernetes.io/part-of=moeray", "--output=json")
        return json.loads(found.stdout)["items"]

    def try_strictly(self, *objects):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return self.kubectl("apply", "--dry-run=server", "--validate=strict", "-f-", input=listed, check=False)

    def knows(self, kind):
        return self.kubectl("get", kind, check=False).returncode == 0


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    need(
        "helm",
        "kubectl",
        "etcd",
        "kube-apiserver",
        "kube-controller-manager",
        "kube-scheduler",
        "openssl",
        "ip",
        root=True,
    )
    folder = tmp_path_factory.mktemp("kubernetes")
    (folder / "tokens").write_text("test,test,test,system:masters\n")
    (folder / "kubeconfig").write_text(json.dumps(KUBECONFIG))
    subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True)
    with Network(folder) as network, contextlib.ExitStack() as started:

        def start(command):
            log = started.enter_context(open(folder / f"{command.split()[0]}.log", "wb"))
            process = network.submit(subprocess.Popen, command.split(), cwd=folder, stdout=log, stderr=log).result()
            started.enter_context(process)
            started.callback(process.kill)

        start("etcd --data-dir=etcd")
        start(API_SERVER)
        kubernetes = Kubernetes(network)
        wait_for(lambda: kubernetes.kubectl("get", "--raw=/readyz", check=False).returncode == 0, 300)
        alone = "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0"
        start(f"kube-controller-manager {alone} --controllers={CONTROLLERS}")
        start(f"kube-scheduler {alone}")
        for path in filter(None, os.environ.get("MOERAY_TEST_CRDS", "").split(os.pathsep)):
            data = Path(path).read_bytes()
            text = (gzip.decompress(data) if path.endswith(".gz") else data).decode()
            for name in kubernetes.kubectl("create", "-f-", "--output=name", input=text).stdout.split():
                wait_for(functools.partial(kubernetes.knows, name.partition("/")[2]))
        yield kubernetes


@pytest.fixture
def kubernetes(control_plane, tmp_path):
    """In a new namespace that admits only restricted pods."""
    name = control_plane.namespace = tmp_path.name.replace("_", "-")
    control_plane.kubectl("create", "namespace", name)
    levels = [f"pod-security.kubernetes.io/{action}=restricted" for action in ("enforce", "warn")]
    control_plane.kubectl("label", "namespace", name, *levels)
    wait_for(lambda: control_plane.knows("serviceaccount/default"))
    return control_plane


def need_kind(kubernetes, kind):
    if not kubernetes.knows(kind):
        pytest.skip(f"needs the definition of {kind} in MOERAY_TEST_CRDS; see Deployment in docs/checks.md")


def as_pod(role, template):
    return {"apiVersion": "v1", "kind": "Pod", **template, "metadata": template["metadata"] | {"name": role}}


@pytest.mark.parametrize("mode", MODES)
def test_chart_installs_upgrades_rolls_back_and_uninstalls(kubernetes, mode):
    if mode == "rayservice":
        need_kind(kubernetes, "rayservices")
    clusters, tokens = [], set()

    def deploy(*arguments, values=None):
        kubernetes.helm(*arguments, values=values and REQUIRED | {"mode": mode} | values)
        manifests = Manifests(kubernetes.helm("get", "manifest", "qwen") + kubernetes.helm("get", "hooks", "qwen"))
        result = kubernetes.try_strictly(*manifests.objects, *(as_pod(*each) for each in manifests.pods.items()))
        assert result.returncode == 0 and "PodSecurity" not in result.stderr, result.stderr
        clusters.append({each["metadata"]["name"] for each in kubernetes.get(f"{mode}s")})
        assert len(clusters[-1]) == (1 if mode == "rayservice" else 3)
        tokens.update(each["data"]["auth_token"] for each in kubernetes.get("secrets"))

    deploy("install", "qwen", CHART, values=REQUIRED)
    for example in EXAMPLES:
        deploy("upgrade", "qwen", CHART, "--values", example, values=EXTRAS)
    if mode == "rayservice":
        growing = {"upgrade": "blue-green", "engines": {"max": 4}, "workers": {"maxNodes": 4}}
        deploy("upgrade", "qwen", CHART, values=growing | {"rayToken": {"secret": "ray"}})
        deploy("upgrade", "qwen", CHART, values=growing | {"image": "moeray:2"})
    deploy("rollback", "qwen", "1")
    assert clusters[0] == clusters[-1] != clusters[1]
    assert len(tokens) == (mode == "statefulset")

    kubernetes.helm("uninstall", "qwen")
    kinds = f"{mode}s,pods,services,secrets,configmaps,ingresses,networkpolicies,poddisruptionbudgets"
    wait_for(lambda: not kubernetes.get(kinds))


def test_upgrade_runs_on_the_same_sixteen_gpus(kubernetes):
    capacity = {"cpu": 96, "memory": "1Ti", "pods": 100, "nvidia.com/gpu": 8, "rdma/ib": 8}
    for name in ("first", "second"):
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": {"allocatable": capacity}}
        kubernetes.kubectl("create", "-f-", input=json.dumps(node))

    def placed(image):
        pods = [each for each in kubernetes.get("pods") if each["spec"]["containers"][0]["image"] == image]
        return sorted(
            each["metadata"]["labels"]["app.kubernetes.io/component"] for each in pods if "nodeName" in each["spec"]
        )

    whole = ["head", *["router"] * 4, "worker", "worker"]
    flags = ["upgrade", "--install", "qwen", CHART, "--values", EXAMPLES[2], "--set=modelCache=null,mode=statefulset"]
    kubernetes.helm(*flags, values={"image": "moeray:1"})
    wait_for(lambda: placed("moeray:1") == whole)
    kubernetes.helm(*flags, values={"image": "moeray:2"})

    def stopping():
        return [each["metadata"]["name"] for each in kubernetes.get("pods") if "deletionTimestamp" in each["metadata"]]

    wait_for(lambda: len(stopping()) == len(whole) and placed("moeray:2") == whole[:-2])
    kubernetes.kubectl("delete", "pods", *stopping(), "--force")  # as a kubelet would, once they had drained
    wait_for(lambda: placed("moeray:2") == whole)
    kubernetes.kubectl("delete", "nodes", "--all")


def test_monitoring_fits_the_prometheus_operator(kubernetes):
    need_kind(kubernetes, "podmonitors,prometheusrules")
    monitoring = {"podMonitor": True, "rules": True, "dashboard": True, "labels": {"release": "prometheus"}}
    kubernetes.helm("install", "qwen", CHART, values=REQUIRED | {"mode": "statefulset", "monitoring": monitoring})
    result = kubernetes.try_strictly(*Manifests(kubernetes.helm("get", "manifest", "qwen")).objects)
    assert result.returncode == 0, result.stderr
    assert len(kubernetes.get("podmonitors,prometheusrules")) == 2


@pytest.mark.parametrize("mode", MODES)
def test_api_server_refuses_a_misspelt_field_and_a_privileged_pod(kubernetes, mode):
    if mode == "rayservice":
        need_kind(kubernetes, "rayservices")
    manifests = Manifests(kubernetes.helm("template", CHART, values=REQUIRED | {"mode": mode}))
    pod = manifests.pods["worker"]
    pod["spec"]["hostIPC"] = True
    assert "violates PodSecurity" in kubernetes.try_strictly(as_pod("worker", pod)).stderr
    pod["spec"]["nodeSelectors"] = {}
    assert "nodeSelectors" in kubernetes.try_strictly(*manifests.objects).stderr
