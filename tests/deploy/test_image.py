"""deploy/Dockerfile, built on a bare Debian and run with a read-only root."""

import json
import signal

import pytest

from tests.deploy.hosts import Host
from tests.deploy.images import DOCKERFILE
from tests.servers import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

GPU_STACK = """
import os, torch, triton
from cupy.cuda import nccl
from triton.runtime.build import compile_module_from_src
from triton.backends.nvidia.driver import include_dirs
assert os.getuid() == 1000 and torch.version.cuda.startswith("13") and triton.__version__ == "3.6.0"
assert nccl.get_version() > 22000
module = '''#include <Python.h>
#include "cuda.h"
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "launcher"};
PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&definition); }'''
compile_module_from_src(module, "launcher", include_dirs=include_dirs)
"""


def container(network, image, command, mounts=None):
    scratch = {path: network.folder / path.strip("/") for path in ("/tmp", "/cache")}
    for folder in scratch.values():
        folder.mkdir()
        folder.chmod(0o777)
    return Host(network, "192.0.2.10", image.root, command, scratch | (mounts or {}), image.env, image.user, True)


def test_cpu_image_serves_and_stops_on_sigterm(network, cpu_image, readable_moe):
    command = [*cpu_image.entrypoint, "serve", "/model", "--host", "0.0.0.0"]
    host = container(network, cpu_image, command, {"/model": readable_moe})
    url = f"http://{host.address}:8000"
    wait_for(lambda: host.process.poll() is not None or network.status(f"{url}/health") == 200, 600)
    body = {"model": "/model", "prompt": "Hello", "max_tokens": 8, "ignore_eos": True}
    assert json.load(network.open(f"{url}/v1/completions", body))["usage"]["completion_tokens"] == 8
    assert host.first.uids().real == 1000
    host.first.send_signal(signal.SIGTERM)
    assert host.process.wait(120) == 0
    assert network.packets_for_elsewhere() == 0


def test_default_image_finds_nccl_and_has_what_triton_compiles_with(network, images):
    host = container(network, images.build("moeray-cuda", DOCKERFILE), ["python", "-c", GPU_STACK])
    assert host.process.wait(600) == 0
    assert list((network.folder / "cache/kernels/triton").rglob("launcher*.so"))
