"""Reads from NCCL's debug log how it joined the ranks. The lines are those of NCCL 2.28 to 2.30."""

import re
from collections.abc import Iterator

from moeray.cluster.doctor.finding import Finding

LOGGING = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,GRAPH"}
CHANNEL = re.compile(r"Channel [\d/]+ : (\d+)\[\w+\] -> (\d+)\[\w+\] (?:\[send\] )?via (P2P|SHM|NET/[^/\n]+)(.*)")
RING = re.compile(r"Pattern 4, .* type (\w+)/")  # the longest kind of path that a ring takes within a node
SOCKETS = "sockets"


def transports(log: str) -> Iterator[tuple[int, int, str]]:
    """(sender, receiver, transport) for each connection in one rank's log."""
    ring = RING.search(log)
    wire = {"NVL": " over NVLink", "NVB": " over NVLink", **dict.fromkeys(["PIX", "PXB", "PHB", "SYS"], " over PCIe")}
    names = {"P2P": "P2P" + wire.get(ring[1] if ring else "", ""), "NET/Socket": SOCKETS}
    for sender, receiver, kind, rest in CHANNEL.findall(log):
        name = names.get(kind, kind.removeprefix("NET/"))
        yield int(sender), int(receiver), name + (" with GPUDirect" if "/GDRDMA" in rest else "")


def slowness(transport: str, same_node: bool) -> str | None:
    if transport == "P2P over PCIe" and same_node:
        return "tensor parallelism will be slow; if `nvidia-smi topo -m` shows no NVLink, prefer pipeline stages"
    if transport.startswith("P2P"):
        return None
    if transport == "SHM":
        return "data passes through the host's memory; check `nvidia-smi topo -p2p r`, and unset NCCL_P2P_DISABLE"
    if same_node:
        return "ranks of one node use the network; unset NCCL_P2P_DISABLE, NCCL_SHM_DISABLE and NCCL_HOSTID"
    if transport == SOCKETS:
        return "this suits only pipeline stages; for RDMA, give Ray /dev/infiniband and libibverbs, or a net plugin"
    if not transport.endswith("GPUDirect"):
        return "data passes through the host's memory; for GPUDirect RDMA, load nvidia-peermem or enable DMA-BUF"
    return None


def judge_transports(logs: list[str], nodes: list[str], shares_gpu: bool) -> Iterator[Finding]:
    """From each rank's log and node: a finding for each transport within nodes, and for each between them."""
    uses: dict[tuple[str, bool], set[tuple[int, int]]] = {}
    for sender, receiver, transport in (each for log in logs for each in transports(log)):
        uses.setdefault((transport, nodes[sender] == nodes[receiver]), set()).add((sender, receiver))
    for (transport, same_node), pairs in uses.items():
        where = ", ".join(sorted({nodes[rank] for pair in pairs for rank in pair}))
        message = f"{transport} {'within' if same_node else 'between'} {where}"
        data = {"transport": transport, "pairs": sorted(pairs)}
        if shares_gpu and same_node:
            yield Finding("ok", "transport", f"{message}, as ranks that share a GPU pose as separate hosts", data)
        elif cause := slowness(transport, same_node):
            yield Finding("warn", "transport", f"{message}: {cause}", data)
        else:
            yield Finding("ok", "transport", message, data)
    if not uses:
        yield Finding("warn", "transport", f"NCCL's log on {nodes[0]} names none; serve with NCCL_DEBUG=INFO to see it")
