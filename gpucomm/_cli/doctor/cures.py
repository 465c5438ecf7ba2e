"""Turns what the probes saw into findings, each with its cure."""

import errno
import re
from collections.abc import Iterator

from gpucomm._base.route_table import NAMES, ROUTES, Trait
from gpucomm._cli import frameworks
from gpucomm._cli.doctor.findings import (
    DIFFERENT_NODES,
    FAILED,
    NO_ROUTE_LEFT,
    NO_SHARING,
    NOT_ALLOWED,
    REFUSED,
    VMM_FAILED,
    WORKS,
    WRONG,
    Attempt,
    Cause,
    Finding,
    Link,
    Rank,
)

_CONTAINER = (
    "run the ranks of a node in one container, or start each container with --pid=host "
    "--ipc=host (Kubernetes: hostPID and hostIPC)"
)
_BINDING = (
    "a cgroup or a container may deny the receiver the sender's GPU: give srun --gpus-per-node and "
    "--gpu-bind=none in place of --gpus-per-task, or Docker --gpus all; then pick each rank's GPU "
    "in the program or by CUDA_VISIBLE_DEVICES, which does not block IPC"
)
_ALLOCATOR = (
    "allocate with cudaMalloc: for PyTorch drop expandable_segments:True and "
    "backend:cudaMallocAsync from PYTORCH_ALLOC_CONF, for CuPy keep the default MemoryPool"
)
_CORRUPTION = (
    "copies between these GPUs lose data, most often because of the IOMMU or PCIe access control "
    "services: ask for iommu=pt or for ACS to be switched off, and until then set "
    "GPUCOMM_ROUTES=inline,staged"
)
_SHARING = (
    "only gpucomm.share needs this: run its processes as one user, in one network namespace, "
    "where CUDA IPC works"
)
_REPORT = "check the GPU with nvidia-smi; if it is well, report this with the output of --json"

_OUT_OF_MEMORY, _PEER_ACCESS_UNSUPPORTED, _TOO_MANY_PEERS = 2, 217, 711
_BY_CODE = {
    NOT_ALLOWED: "unset GPUCOMM_ROUTES, or add the route to it on every rank",
    NO_ROUTE_LEFT: "unset GPUCOMM_ROUTES, or add staged to it on every rank",
    "not exportable": _ALLOCATOR,
    "pinning failed": (
        "raise the limit on locked memory (ulimit -l; Docker: --ulimit memlock=-1), or lower "
        "GPUCOMM_PINNED_LIMIT"
    ),
    "no ipc events": "give the ranks one /dev/shm: start each container with --ipc=host",
}
_BY_DRIVER_RESULT = {
    _OUT_OF_MEMORY: (
        "leave some GPU memory free (JAX: XLA_PYTHON_CLIENT_MEM_FRACTION), or lower "
        "GPUCOMM_BOUNCE_SIZE and GPUCOMM_IPC_CACHE_LIMIT"
    ),
    _TOO_MANY_PEERS: "have each GPU exchange messages with at most eight others on its node",
    -errno.EMFILE: "raise the limit on open files (ulimit -n)",
    -errno.ECONNREFUSED: (
        "the ranks of a node need one network namespace: run them in one container, or start each "
        "with --network=host"
    ),
    -errno.EACCES: "run the ranks as one user",
}


def cure_for(cause: Cause, source: Rank, dest: Rank) -> str:
    if cause.code == DIFFERENT_NODES:
        if source.boot_id and source.boot_id == dest.boot_id:
            return f"they are on one machine: {_CONTAINER}, and with --uts=host for one host name"
        return "none is needed; place the ranks that talk most on one node"
    if cure := _BY_CODE.get(cause.code) or _BY_DRIVER_RESULT.get(cause.driver_result):
        return cure
    if cause.code == VMM_FAILED:
        return f"JAX's arrays and PyTorch's expandable segments take bounce here; {_ALLOCATOR}"
    if cause.code != "ipc failed":
        return _REPORT
    if source.is_wsl:
        return "CUDA IPC is unreliable under WSL 2, so use native Linux"
    if source.pid_namespace != dest.pid_namespace:
        return f"the ranks are in different PID namespaces: {_CONTAINER}"
    if cause.driver_result == _PEER_ACCESS_UNSUPPORTED:
        return "these GPUs have no peer access: 'nvidia-smi topo -p2p r' shows the pairs that do"
    if source.gpu is not None and source.gpu["uuid"] not in dest.visible_gpus:
        return _BINDING
    return f"{_CONTAINER}; outside containers, the driver has no CUDA IPC here, as on Tegra"


def of_links(links: list[Link], ranks: list[Rank]) -> list[Finding]:
    """Pairs with the same trouble share a finding."""
    findings: dict[tuple[str, str, str], Finding] = {}
    for link in links:
        for key in _troubles(link, ranks[link.source], ranks[link.dest]):
            findings.setdefault(key, Finding(*key)).pairs.append((link.source, link.dest))
    return list(findings.values())


def _troubles(link: Link, source: Rank, dest: Rank) -> Iterator[tuple[str, str, str]]:
    for name, attempt in link.attempts.items():
        reason = attempt.reason
        if attempt.outcome == WRONG:
            taken = name if name in NAMES else link.route
            is_direct = any(
                Trait.COPIES_BETWEEN_GPUS in r.traits for r in ROUTES if r.name == taken
            )
            yield WRONG, f"{name} gave wrong data: {reason}", _CORRUPTION if is_direct else _REPORT
        elif attempt.outcome == REFUSED and attempt.code == "peer check failed":
            # Messages are safe, but the machine does damage data, for other libraries too.
            yield WRONG, f"{name} was refused: {reason}", _CORRUPTION
        elif attempt.outcome != WORKS:
            verb = {REFUSED: "was refused", FAILED: "failed"}[attempt.outcome]
            yield attempt.outcome, f"{name} {verb}: {reason}", cure_for(attempt, source, dest)
    for fallback in link.fallbacks:
        yield "fallback", fallback.reason, cure_for(fallback, source, dest)


def of_services(services: dict[str, list[Attempt]], ranks: list[Rank]) -> list[Finding]:
    """Each has an attempt for every rank."""
    findings: dict[str, Finding] = {}
    for name, attempts in services.items():
        for rank, attempt in zip(ranks, attempts, strict=True):
            if attempt.outcome == WORKS:
                continue
            kind, cure = attempt.outcome, cure_for(attempt, rank, rank)
            verb = {WRONG: "gave wrong data", FAILED: "failed", REFUSED: "took a fallback"}[kind]
            if (name, kind) == ("sharing", REFUSED):
                kind, verb, cure = NO_SHARING, "was refused", _SHARING
            elif kind == WRONG:
                cure = _CORRUPTION
            elif kind == REFUSED and cure == _REPORT:
                cure = "the result is the same; mend what stops ipc and the kernels to speed it up"
            text = f"{name} {verb}: {attempt.reason}"
            findings.setdefault(text, Finding(kind, text, cure)).pairs.append((rank.rank,) * 2)
    return list(findings.values())


def of_ranks(ranks: list[Rank]) -> list[Finding]:
    findings: dict[str, Finding] = {}
    for rank in ranks:
        for finding in _of_rank(rank, [other for other in ranks if other.node == rank.node]):
            findings.setdefault(finding.text, finding).pairs.append((rank.rank, rank.rank))
    return list(findings.values())


def _of_rank(rank: Rank, node: list[Rank]) -> Iterator[Finding]:
    if rank.gpu is None:
        cure = (
            "ask for a GPU (Docker: --gpus all; Apptainer: --nv; Slurm: --gpus-per-node), and "
            "check CUDA_VISIBLE_DEVICES and nvidia-smi"
        )
        yield Finding("no GPU", f"only host messages were tried: {rank.why_no_gpu}", cure)
    for framework, variable, pattern, _, is_exportable in frameworks.CHOICES:
        value = rank.allocator_settings.get(variable, "")
        if not is_exportable and (found := re.search(pattern, value, re.IGNORECASE)):
            text = f"with {variable}={value}, {framework}'s arrays get bounce in place of ipc"
            cure = (
                f"unset {variable}" if found[0] == value else f"remove {found[0]} from {variable}"
            )
            yield Finding("allocator", text, cure)
    used = [other.gpu["uuid"] for other in node if other.gpu is not None]
    idle = {uuid for other in node for uuid in other.visible_gpus} - set(used)
    if idle and rank.gpu is not None and used.count(rank.gpu["uuid"]) > 1:
        yield Finding(
            "binding",
            "ranks share a GPU while another stands idle",
            "give every rank the same CUDA_VISIBLE_DEVICES, with all of the node's GPUs, and start "
            "the program with gpucomm run --bind-gpu",
        )
    if sum(set(other.cores) <= set(rank.cores) for other in node) > len(rank.cores):
        yield Finding(
            "binding",
            "there are more ranks than cores for them, and a rank spins while it waits",
            "start fewer ranks on a node, or give each a core (mpiexec --bind-to core; srun "
            "--cpus-per-task)",
        )
