"""Tells a command whether another has replaced its server, on a cluster that outlives commands."""

from moeray.cluster.ray_engine import NAMESPACE


class Claim:
    """On a server's name. Routers are found by name, so a command that has lost it must leave them alone."""

    def __init__(self, name: str, replacing: bool) -> None:
        """Only a command that is `replacing` makes others lose theirs: any other may yet find the name taken."""
        import ray
        from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put

        key, job = f"{name}/replacer", ray.get_runtime_context().get_job_id().encode()
        self._last_replacer = lambda: _internal_kv_get(key, namespace=NAMESPACE)
        self._expected = job if replacing else self._last_replacer()
        if replacing:
            _internal_kv_put(key, job, namespace=NAMESPACE)

    def is_lost(self) -> bool:
        return self._last_replacer() != self._expected
