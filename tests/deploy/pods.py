"""Runs the chart's pods as hosts, in the real image, doing the parts of the kubelet and of KubeRay by hand."""

import json
import signal
import tempfile
import urllib.request
from pathlib import Path

import yaml

from tests.deploy.hosts import Host
from tests.servers import wait_for

HEAD, ROUTER, WORKERS = "192.0.2.10", "192.0.2.11", ("192.0.2.12", "192.0.2.13")
SECRETS = {"api-key": "key'$(id)", "token": "hf_secret", "password": "pa$s word", "auth_token": "5e" * 32}


class Pod:
    def __init__(self, network, image, manifests, template, address, names):
        self._network = network
        [self.container] = template["spec"]["containers"]
        sources = {each["name"]: self._volume(each, manifests) for each in template["spec"].get("volumes", [])}
        mounts = {each["mountPath"]: sources[each["name"]] for each in self.container.get("volumeMounts", [])}
        env = image.env | {each["name"]: self._value(each) for each in self.container.get("env", [])}
        if manifests.all("RayService"):
            env |= {"RAY_ADDRESS": f"{'127.0.0.1' if address == HEAD else HEAD}:6379"}
            env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": SECRETS["auth_token"]}
        user = "{runAsUser}:{runAsGroup}".format(**template["spec"]["securityContext"])
        read_only = self.container["securityContext"]["readOnlyRootFilesystem"]
        self.host = Host(network, address, image.root, self.container["command"], mounts, env, user, read_only, names)

    def _volume(self, volume, manifests):
        if "hostPath" in volume:
            return volume["hostPath"]["path"]
        folder = Path(tempfile.mkdtemp(prefix=f"{volume['name']}-", dir=self._network.folder))
        folder.chmod(0o777)
        for each in manifests.all("ConfigMap"):
            if each["metadata"]["name"] == volume.get("configMap", {}).get("name"):
                for name, text in each["data"].items():
                    (folder / name).write_text(text)
        return folder

    def _value(self, variable):
        match variable:
            case {"valueFrom": {"secretKeyRef": {"key": key}}}:
                return SECRETS[key]
            case {"valueFrom": {"resourceFieldRef": {"resource": "requests.cpu"}}}:
                return self.container["resources"]["requests"]["cpu"]
        return variable["value"]

    def passes(self, probe):
        assert self.host.process.poll() is None, f"the pod at {self.host.address} has ended"
        get = self.container[probe]["httpGet"]
        port = {each["name"]: each["containerPort"] for each in self.container["ports"]}.get(get["port"], get["port"])
        return self._network.status(f"http://{self.host.address}:{port}{get['path']}") == 200

    def delete(self):
        """Returns the exit status of its preStop hook."""
        status = self.host.start(*self.container["lifecycle"]["preStop"]["exec"]["command"]).wait()
        if self.host.process.poll() is None:
            self.host.first.send_signal(signal.SIGTERM)
        self.host.process.wait(120)
        return status


class Release:
    """A head, a router and two workers."""

    def __init__(self, network, image, manifests):
        self._network, self._image, self._manifests = network, image, manifests
        services = {each["spec"]["ports"][0]["name"]: each["metadata"]["name"] for each in manifests.all("Service")}
        self._names = {name: {"http": ROUTER, "gcs-server": HEAD}[port] for port, name in services.items()}
        self.url = f"http://{ROUTER}:8000"
        self.head, self.router = self.start("head", HEAD), self.start("router", ROUTER)
        self.workers = [self.start("worker", address) for address in WORKERS]
        if manifests.all("RayService"):
            wait_for(lambda: self.dashboard(yaml.safe_load(manifests.serve_config)), 600)

    @property
    def pods(self):
        return [self.head, self.router, *self.workers]

    def wait_until_ready(self):
        """Fails at once if a pod ends."""
        wait_for(lambda: all([pod.passes("readinessProbe") for pod in self.pods]), 900)  # noqa: C419

    def start(self, role, address):
        """Waits for it: on a busy machine, nodes that start together run into Ray's time limits."""
        pod = Pod(self._network, self._image, self._manifests, self._manifests.pods[role], address, self._names)
        wait_for(lambda: pod.passes("startupProbe"), 600)
        return pod

    def helm_test(self):
        pod = Pod(self._network, self._image, self._manifests, self._manifests.one("Pod"), "192.0.2.20", self._names)
        return pod.host.process.wait(), pod.host.log.read_text()

    def dashboard(self, config=None, token=SECRETS["auth_token"]):
        """KubeRay's call to read or set the Serve config. None if it fails."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {token}"}
        url, body = f"http://{HEAD}:8265/api/serve/applications/", config and json.dumps(config).encode()
        request = urllib.request.Request(url, body, headers, method="PUT" if config else "GET")
        try:
            return self._network.submit(urllib.request.urlopen, request).result().read().decode() or "{}"
        except OSError:
            return None
