"""Which command a server's name belongs to, on a cluster that outlives commands."""

from moeray.cluster.ray_engine import NAMESPACE, find_supervisors
from moeray.errors import Replaced, StartupError


class Claim:
    """Routers are found by name, so a command whose server has been replaced must leave them alone."""

    def __init__(self, name: str, replacing: bool) -> None:
        self._name, self._replacing, self._key = name, replacing, f"{name}/replacer"
        self._is_made, self._replacer = False, b""  # the embedded cluster needs no claim

    def make(self) -> bool:
        """Returns whether there was a server to replace. Only a command that is `replacing` makes others lose."""
        import ray
        from ray.experimental.internal_kv import _internal_kv_put

        from moeray.serving.deployment import has_routers, remove_routers

        job = ray.get_runtime_context().get_job_id().encode()
        if self._replacing:
            _internal_kv_put(self._key, job, namespace=NAMESPACE)
        self._is_made, self._replacer = True, job if self._replacing else self._last_replacer()
        supervisors = find_supervisors(self._name)
        if (taken := bool(supervisors) or has_routers(self._name)) and not self._replacing:
            raise StartupError(f"the cluster has a server named {self._name}; give another --name, or --replace it")
        if self._replacing:
            remove_routers(self._name)
            for supervisor in supervisors:
                ray.kill(supervisor)
        return taken

    def is_lost(self) -> bool:
        return self._is_made and self._last_replacer() != self._replacer

    def check(self) -> None:
        if self.is_lost():
            raise Replaced(f"Another command has replaced the server named {self._name}.")

    def give_up(self) -> None:
        from moeray.serving.deployment import remove_routers

        if self._is_made and not self.is_lost():
            remove_routers(self._name)

    def _last_replacer(self) -> bytes:
        from ray.experimental.internal_kv import _internal_kv_get

        return _internal_kv_get(self._key, namespace=NAMESPACE) or b""
