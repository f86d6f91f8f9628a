"""The checks in order. A rank that fails or hangs ends them, as the others cannot go on without it."""

import asyncio
import math
from collections.abc import Callable, Iterable
from typing import Any

import ray
from msgspec.structs import replace
from ray.exceptions import RayError

from moeray.cluster.calls import EngineFailure
from moeray.cluster.doctor.finding import Finding
from moeray.cluster.doctor.parity import Parity
from moeray.cluster.doctor.probes import Probes, node_names
from moeray.cluster.doctor.software import inspect_node, judge_shared_memory, judge_versions
from moeray.cluster.doctor.transports import judge_transports
from moeray.cluster.placement import uses_gpus
from moeray.config import EngineConfig
from moeray.errors import StartupError

TOKENS = {"cuda": {"decode": 32, "prefill": 8192}, "cpu": {"decode": 32, "prefill": 512}}  # of a default step


class Checkup:
    def __init__(
        self, config: EngineConfig, ranks: int | None, seconds: float, show: Callable[[Finding], None]
    ) -> None:
        cluster = ray.cluster_resources()
        on_gpus = uses_gpus(config, cluster)
        every = max(1, int(cluster.get("GPU", 0)) * math.floor(1 / config.gpus_per_rank)) if on_gpus else 2
        self.config = replace(config, device="cuda" if on_gpus else "cpu", data_parallel_size=ranks or every)
        self.probes, self.seconds, self.show = Probes(self.config, seconds), seconds, show
        self.check = "versions"  # the one under way

    async def run(self) -> None:
        try:
            await self._run_checks()
        except (EngineFailure, StartupError) as error:
            self.show(Finding("fail", self.check, f"{error}\nThe later checks were not run."))
        finally:
            await self.probes.stop()
            self.probes.release()

    async def _run_checks(self) -> None:
        probes, names = self.probes, node_names()
        nodes = dict(zip(names.values(), await asyncio.gather(*map(self._inspect, names, names.values())), strict=True))
        self._show_all(judge_versions("versions", {name: versions for name, (versions, _) in nodes.items()}))
        self.check = "ranks"
        await probes.spawn()
        self.show(Finding("ok", "ranks", f"{len(probes.hosts)} on {', '.join(dict.fromkeys(probes.hosts))}"))
        uses_nccl = self.config.device == "cuda" and self.config.ranks > 1
        free = {name: size for name, (_, size) in nodes.items()}
        self._show_all(judge_shared_memory(free, free.keys() & probes.hosts if uses_nccl else set()))
        self.check = "devices"
        self._show_all(
            judge_versions("devices", dict(zip(probes.names, await probes.ask_all("describe"), strict=True)))
        )
        parity = Parity(probes, self.config)
        if parity.layouts:
            await self._check_collectives(parity.layouts["tensor parallel"].tensor_parallel_size)
        else:
            self.show(Finding("warn", "collectives", "one rank has none; raise --ranks, or give --gpus-per-rank 0.5"))
        self.check = "one rank"
        self.show(await parity.check_alone())
        for self.check in parity.layouts:
            self.show(await parity.check(self.check))

    async def _inspect(self, node: str, name: str) -> tuple[dict[str, str], int]:
        task: Any = ray.remote(num_cpus=0, max_retries=0, label_selector={"ray.io/node-id": node})(inspect_node)
        try:
            return await asyncio.wait_for(task.remote(), self.seconds)
        except TimeoutError:
            raise StartupError(
                f"{name} ran no task in {self.seconds:g} s; open Ray's ports, or raise --timeout"
            ) from None
        except RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise StartupError(f"{name} cannot run moeray ({cause}); install the same version there") from None

    async def _check_collectives(self, tensor_size: int) -> None:
        probes, ranks, self.check = self.probes, self.config.ranks, "connect"
        await probes.ask_all("join", *await probes.ask("open_rendezvous", {0: ()}))
        await self._time("all-reduce", ranks)
        await self._time("all-to-all", ranks)
        if self.config.device == "cuda":  # before there are subgroups, which number their ranks anew
            logs = [log or "" for log in await probes.logs()]
            self._show_all(judge_transports(logs, probes.hosts, self.config.gpus_per_rank < 1))
        else:
            self.show(Finding("ok", "transport", "Gloo over sockets"))
        if tensor_size < ranks:
            await self._time("all-reduce", tensor_size)

    async def _time(self, collective: str, size: int) -> None:
        probes, self.check = self.probes, collective
        for step, tokens in TOKENS[self.config.device].items():
            results = await probes.ask_all("measure", collective, tokens, size)
            seconds, sent, _ = max(results)
            message = (
                f"{sent >> 10} KiB on each of {size} ranks: {seconds * 1e6:.0f} us, {sent / seconds / 1e9:.2f} GB/s"
            )
            if wrong := ", ".join(name for name, (*_, right) in zip(probes.names, results, strict=True) if not right):
                message = f"wrong numbers reached {wrong}; find the link with NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1"
            data = {"step": step, "ranks": size, "bytes": sent, "seconds": seconds}
            self.show(Finding("fail" if wrong else "ok", collective, f"{step}, {message}", data))

    def _show_all(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.show(finding)
