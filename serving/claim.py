"""Which command a server's name belongs to, on a cluster that outlives commands."""

import ray
from ray.experimental import internal_kv

from moeray.cluster.ray_engine import NAMESPACE


class Claim:
    """Takes the name over. Routers are found by name, so a command that has lost it must leave them alone."""

    def __init__(self, name: str) -> None:
        self._key, self._job = f"{name}/command", ray.get_runtime_context().get_job_id().encode()
        internal_kv._internal_kv_put(self._key, self._job, namespace=NAMESPACE)

    def is_lost(self) -> bool:
        return internal_kv._internal_kv_get(self._key, namespace=NAMESPACE) != self._job
