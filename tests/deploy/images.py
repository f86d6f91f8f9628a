"""Builds Dockerfiles with Buildah, which needs no daemon. The base is made by debootstrap, so no registry is asked."""

import json
import os
import re
import ssl
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCKERFILE = ROOT / "deploy/Dockerfile"
BASE, RELEASE = re.search(r"^FROM (\S+:([a-z]+)\S*)", DOCKERFILE.read_text(), re.MULTILINE).groups()
TRUST = "/run/host.crt"
# So that pip and uv work inside a build as they do on this machine.
PACKAGE_SETTINGS = {
    name: value for name, value in os.environ.items() if re.fullmatch(r"(PIP|UV)_.*(INDEX|LINKS).*", name)
}
PACKAGE_SETTINGS |= {"SSL_CERT_FILE": TRUST, "PIP_CERT": TRUST}


@dataclass
class Image:
    root: str
    env: dict
    user: str
    entrypoint: list


class Images:
    def __init__(self, folder):
        self._containers = []
        self._buildah = ["buildah", f"--root={folder}/store", f"--runroot={folder}/run", "--storage-driver=overlay"]
        if BASE not in self._call("images", "--format={{.Name}}:{{.Tag}}"):
            container = self._call("from", "scratch")
            subprocess.run(["debootstrap", "--variant=minbase", RELEASE, self._call("mount", container)], check=True)
            settings = PACKAGE_SETTINGS | {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
            self._call("config", *(f"--env={name}={value}" for name, value in settings.items()), container)
            self._call("commit", "--quiet", "--rm", container, BASE)

    def _call(self, *arguments):
        return subprocess.run(
            [*self._buildah, *arguments], check=True, stdout=subprocess.PIPE, text=True
        ).stdout.strip()

    def build(self, name, dockerfile, *flags):
        wheels = [each for each in PACKAGE_SETTINGS.get("PIP_FIND_LINKS", "").split() if os.path.isdir(each)]
        volumes = {ssl.get_default_verify_paths().cafile: TRUST} | {each: each for each in wheels}
        flags += tuple(f"--volume={source}:{path}:ro" for source, path in volumes.items())
        options = ["--isolation=chroot", "--pull-never", "--layers", f"--tag={name}", f"--file={dockerfile}"]
        subprocess.run([*self._buildah, "build", *options, *flags, ROOT], check=True)
        config = json.loads(self._call("inspect", "--type=image", name))["OCIv1"]["config"]
        env = {
            key: value for key, value in (each.split("=", 1) for each in config["Env"]) if key not in PACKAGE_SETTINGS
        }
        self._containers.append(self._call("from", "--pull-never", name))
        root = self._call("mount", self._containers[-1])
        return Image(root, env, config.get("User", "0:0"), config.get("Entrypoint", []))

    def close(self):
        for container in self._containers:
            self._call("rm", container)
