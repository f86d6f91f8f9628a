"""Renders the chart, and reads what comes out."""

import json
import subprocess
from pathlib import Path

import yaml

HELM = Path(__file__).parents[2] / "helm"
CHART = HELM / "moeray"
EXAMPLES = sorted((HELM / "examples").glob("*.yaml"))
MODES = ["rayservice", "statefulset"]
REQUIRED = {"image": "registry.example.com/moeray:1", "model": "org/model"}
# Whatever is off by default, in both modes.
EXTRAS = {
    "apiKey": {"secret": "keys"},
    "hubToken": {"secret": "keys"},
    "gcsFaultTolerance": {"redisAddress": "redis:6379", "password": {"secret": "keys"}},
    "kernelCache": {"persistentVolumeClaim": {"claimName": "kernels"}},
    "imagePullSecrets": [{"name": "registry"}],
    "env": [{"name": "NCCL_DEBUG", "value": "INFO"}],
    "volumes": [{"name": "folder", "persistentVolumeClaim": {"claimName": "folder"}}],
    "volumeMounts": [{"name": "folder", "mountPath": "/models"}],
    "workers": {"rdma": {"rdma/ib": 1}, "nodeSelector": {"pool": "gpu"}, "annotations": {"example.com/a": "b"}},
    "ingress": {"enabled": True, "className": "traefik", "host": "llm.example.com", "tlsSecret": "tls"},
    "networkPolicy": {"httpFrom": [{"ipBlock": {"cidr": "10.0.0.0/8"}}], "metricsFrom": [{"namespaceSelector": {}}]},
    "monitoring": {"dashboard": True},
}


def helm(*arguments, values=None, **options):
    """`values` override any file among the arguments."""
    command = ["helm", *map(str, arguments), *(["--values=-"] if values else [])]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, **options)


def render(values=None, *flags, release="qwen"):
    result = helm("template", release, CHART, *flags, values=REQUIRED | (values or {}))
    assert result.returncode == 0, result.stderr
    return Manifests(result.stdout)


class Manifests:
    def __init__(self, text):
        self.text = text
        self.objects = list(filter(None, yaml.safe_load_all(text)))

    def all(self, kind):
        return [each for each in self.objects if each["kind"] == kind]

    def one(self, kind):
        [found] = self.all(kind)
        return found

    @property
    def pods(self):
        """{role: pod template}"""
        groups = [each["spec"] for each in self.all("StatefulSet")]
        for service in self.all("RayService"):
            cluster = service["spec"]["rayClusterConfig"]
            groups += [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
        templates = [group["template"] for group in groups]
        return {each["metadata"]["labels"]["app.kubernetes.io/component"]: each for each in templates}

    @property
    def serve_config(self):
        if services := self.all("RayService"):
            return services[0]["spec"]["serveConfigV2"]
        return next(each["data"]["serve.yaml"] for each in self.all("ConfigMap") if "serve.yaml" in each["data"])
