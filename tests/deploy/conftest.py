import os
import shutil
from pathlib import Path

import pytest

from tests.deploy.hosts import Network
from tests.deploy.images import DOCKERFILE, Images
from tests.deploy.programs import need


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """With MOERAY_TEST_IMAGES set to a folder, the layers are kept there for the next run."""
    need("buildah", "debootstrap", root=True)
    kept = os.environ.get("MOERAY_TEST_IMAGES")
    folder = Path(kept).resolve() if kept else tmp_path_factory.mktemp("images")
    images = Images(folder)
    yield images
    images.close()
    if not kept:
        shutil.rmtree(folder)


@pytest.fixture(scope="session")
def cpu_image(images):
    return images.build("moeray-cpu", DOCKERFILE, "--build-arg=TORCH=cpu")


@pytest.fixture
def network(tmp_path):
    need("ip", "unshare", "nsenter", root=True)
    with Network(tmp_path) as network:
        yield network
        for host in network.hosts:  # shown if the test has failed
            print(f"--- {host.address}\n{host.log.read_text()[-5000:]}")


@pytest.fixture(scope="session")
def readable_moe(tiny_moe):
    """For users other than root."""
    for path in (tiny_moe, *tiny_moe.iterdir()):
        path.chmod(0o755)
    return tiny_moe
