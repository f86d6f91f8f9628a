"""Takes a rank's moves, and tells when they have ended."""

import functools
from concurrent.futures import Future

from moeray.config import EngineConfig
from moeray.messages import Hangup, Move, Moved, Spill, Transfer
from moeray.workers.collectives.mesh import Mesh
from moeray.workers.kv import PagedKV
from moeray.workers.moving.export import Export
from moeray.workers.moving.host import HostMemory, Running
from moeray.workers.moving.peer import Peer


class Mover:
    def __init__(self, config: EngineConfig, kv: PagedKV, mesh: Mesh, address: str) -> None:
        self._config, self._kv, self._mesh, self._address = config, kv, mesh, address
        self._spills: dict[int, Running] = {}
        self._peers: dict[tuple[str, tuple[int, int]], Peer] = {}  # by connection and groups
        self._transfers: dict[int, tuple[Future[None], Peer]] = {}
        self._failed: list[Moved] = []

    @functools.cached_property
    def export(self) -> Export:
        return Export(self._kv)

    @property
    def busy(self) -> bool:
        return bool(self._spills or self._transfers or self._failed)

    def take_host_memory(self, has_state: bool) -> HostMemory:
        self.host = HostMemory(self.export, self._config.kv_offloading_size, has_state, self._mesh.world)
        return self.host

    def start(self, move: Move) -> None:
        match move:
            case Spill(number=None):
                self.host.evict(move)
            case Spill(number=int(number)):
                self._spills[number] = self.host.start(move)
            case Transfer():
                peer = self._peer_for(move)
                self._transfers[move.number] = peer.start(move), peer
            case Hangup():
                for key in [key for key in self._peers if key[0] == move.connection]:
                    self._hang_up(self._peers.pop(key))

    def ended(self) -> list[Moved]:
        ended, self._failed = self._failed, []
        for number in [number for number, spill in self._spills.items() if spill.ended.query()]:
            del self._spills[number]
            ended.append(Moved(number))
        for number, (future, peer) in list(self._transfers.items()):
            if future.done():
                del self._transfers[number]
                ended.append(Moved(number, repr(error) if (error := future.exception()) else None))
            elif peer.is_stuck:
                peer.silence()
                del self._transfers[number]
                ended.append(Moved(number, f"nothing got through in {self._config.watchdog_seconds:g} s"))
        return ended

    def _peer_for(self, transfer: Transfer) -> Peer:
        if (key := (transfer.connection, transfer.groups)) not in self._peers:
            config, place = self._config, self._mesh.place
            name = f"{key} {place.stage} {place.tensor_rank}"
            self._peers[key] = Peer(self.export, name, self._address, config.gpus_per_rank < 1, config.watchdog_seconds)
        return self._peers[key]

    def _hang_up(self, peer: Peer) -> None:
        peer.hang_up()
        for number in [number for number, (_, own) in self._transfers.items() if own is peer]:
            del self._transfers[number]
            self._failed.append(Moved(number, "the connection was closed"))
