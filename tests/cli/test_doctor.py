import dataclasses
import json

import pytest

from gpucomm._base import route_table, settings
from gpucomm._cli.doctor import cures, routes, summary
from gpucomm._cli.doctor.findings import Cause, Link, Rank
from gpucomm._cli.launch import run_ranks
from tests.cli.command import gpucomm

launches = pytest.mark.mpi(launches_itself=True)
QUICK = {"GPUCOMM_CHUNK_SIZE": "64K", "GPUCOMM_BOUNCE_SIZE": "256K"}

# Runs the command line on a rank, after code that gives that rank a trouble of its own.
PROGRAM = """
import os, sys, time
rank = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
{}
from gpucomm._cli.main import main
sys.exit(main(sys.argv[1:]))
"""


class Visit:
    def __init__(self, status, text, path, errors):
        self.status, self.text, self.results = status, text, json.loads(path.read_text())
        self.links = {(link["source"], link["dest"]): link for link in self.results["links"]}
        assert self.results["ok"] == (status == 0), f"the job ended with {status}:\n{errors}"

    def finding(self, words):
        (found,) = [each for each in self.results["findings"] if words in each["text"]]
        assert found["text"] in self.text
        assert found["cure"] in " ".join(self.text.split())
        return found

    def outcomes(self, source, dest):
        return {name: it["outcome"] for name, it in self.links[source, dest]["attempts"].items()}


@pytest.fixture
def doctor(tmp_path, capfd):
    def visit(*options, before="", **environment):
        path = tmp_path / "doctor.json"
        arguments = ["-c", PROGRAM.format(before), "doctor", f"--json={path}", *options]
        status = run_ranks(2, arguments, environment=QUICK | environment, timeout=120)
        output = capfd.readouterr()
        assert "Traceback" not in output.err
        assert path.exists(), f"the job ended with {status}:\n{output.out}{output.err}"
        return Visit(status, output.out, path, output.err)

    return visit


def test_every_route_has_a_row():
    assert set(route_table.NAMES) == {"host", *settings.DEVICE_ROUTES}


@pytest.mark.needs("one node")
@launches
def test_a_healthy_machine_passes_on_every_pair(tmp_path):
    allocator = {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64,backend:cudaMallocAsync"}
    result = gpucomm("doctor", "-n3", "--json", tmp_path / "d.json", **QUICK, **allocator)
    visit = Visit(result.returncode, result.stdout, tmp_path / "d.json", result.stderr)
    assert visit.status == 0, result.stderr
    for trial in ("collective", "sharing"):
        assert [attempt["outcome"] for attempt in visit.results[trial]] == ["works"] * 3
        assert f"  {trial:<14}works: 3" in visit.text
    assert list(visit.links) == [(source, dest) for source in range(3) for dest in range(3)]
    for (source, dest), link in visit.links.items():
        direct = ["local"] if source == dest else ["ipc", "bounce", "ipc from VMM"]
        tried = ["host", "inline", *direct, "staged", "any route"]
        assert visit.outcomes(source, dest) == dict.fromkeys(tried, "works")
        assert link["route"] == direct[0]
    assert "from 1  ipc    local  ipc" in visit.text
    assert visit.finding("PyTorch's arrays")["cure"].startswith("remove backend:cudaMallocAsync")


@launches
def test_control_characters_in_a_variable_are_escaped(doctor):
    visit = doctor(PYTORCH_ALLOC_CONF="backend:cudaMallocAsync,\x1b[2J")
    assert r"Async,\x1b[2J" in visit.text and "\x1b" not in visit.text


@pytest.mark.needs("one node")
@launches
@pytest.mark.emulator
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("cuMemImportFromShareableHandle=801", "cuMemImportFromShareableHandle failed"),
        ("cuMemCreate=801", "cuMemCreate failed"),
        ("reused-vmm-ids", "this driver does not show when VMM memory is replaced"),
    ],
)
def test_refused_vmm_memory_costs_only_speed_and_has_its_reason(doctor, fault, reason):
    visit = doctor(GPUCOMM_EMULATOR_FAULTS=fault)
    assert visit.status == 0 and visit.links[0, 1]["route"] == "ipc"
    found = visit.finding(f"ipc from VMM was refused: {reason}")
    assert found["pairs"] == [[0, 1], [1, 0]] and "cudaMalloc" in found["cure"]


@pytest.mark.needs("one node")
@launches
@pytest.mark.emulator
def test_refused_ipc_and_pinning_cost_only_speed_and_have_their_cures(doctor):
    visit = doctor(GPUCOMM_EMULATOR_FAULTS="cuIpcOpenMemHandle=801,cuMemHostRegister=2")
    assert visit.status == 0
    assert visit.links[0, 1]["route"] == visit.links[1, 0]["route"] == "staged"
    for route in ("ipc", "bounce"):
        found = visit.finding(f"{route} was refused: cuIpcOpenMemHandle failed")
        assert found["pairs"] == [[0, 1], [1, 0]]
        assert "--ipc=host" in found["cure"]
    assert "ulimit -l" in visit.finding("cuMemHostRegister")["cure"]


@pytest.mark.needs("one node")
@launches
@pytest.mark.emulator
def test_hidden_gpus_are_a_finding_only_where_a_cgroup_denies_them(doctor):
    one_each = "os.environ['CUDA_VISIBLE_DEVICES'] = str(rank)"
    visit = doctor(before=one_each)
    assert (visit.status, visit.links[0, 1]["route"]) == (0, "ipc")
    assert "refused" not in visit.text
    visit = doctor(before=one_each, GPUCOMM_EMULATOR_FAULTS="deny-hidden-devices")
    assert (visit.status, visit.links[0, 1]["route"]) == (0, "staged")
    assert "--gpu-bind=none" in visit.finding("ipc was refused")["cure"]


@pytest.mark.needs("one node")
@launches
@pytest.mark.emulator
def test_pool_memory_and_missing_events_are_explained(doctor):
    pool_arrays = """
from gpucomm._cli.bench import arrays
from tests.cli.test_doctor import PoolArray
arrays.allocate = lambda kind, size, device, usual=arrays.allocate: (
    PoolArray(size) if rank == 0 else usual(kind, size, device)
)
"""
    visit = doctor(before=pool_arrays, GPUCOMM_EMULATOR_FAULTS="cuIpcOpenEventHandle=801")
    assert visit.status == 0
    assert (visit.links[0, 1]["route"], visit.links[1, 0]["route"]) == ("bounce", "ipc")
    found = visit.finding("pool memory cannot be exported")
    assert found["pairs"] == [[0, 1]]
    assert "cudaMallocAsync" in found["cure"]
    assert "/dev/shm" in visit.finding("cuIpcOpenEventHandle")["cure"]


class PoolArray:
    def __init__(self, size, memory=None, start=0):
        from tests.support import cuda

        self.memory = memory or cuda.Allocation(size, "pool")
        data = (self.memory.address + start, False)
        self.__cuda_array_interface__ = dict(shape=(size,), typestr="|u1", data=data, version=3)

    def __getitem__(self, part):
        return PoolArray(part.stop - part.start, self.memory, part.start)


@pytest.mark.needs("one node")
@launches
@pytest.mark.emulator
@pytest.mark.parametrize("gpus", ["1", "2"])
def test_damaged_peer_copies_fail_the_run(doctor, gpus):
    visit = doctor(GPUCOMM_EMULATOR_FAULTS="corrupt-peer-copies", GPUCOMM_EMULATOR_DEVICES=gpus)
    assert visit.status != 0
    found = visit.finding("ipc ")
    assert (found["kind"], found["pairs"]) == ("wrong data", [[0, 1], [1, 0]])
    assert "iommu=pt" in found["cure"]
    assert visit.outcomes(0, 1)["staged"] == visit.outcomes(0, 0)["local"] == "works"


@pytest.mark.needs("one node")
@launches
@pytest.mark.emulator
def test_a_gpu_that_dies_is_reported_without_a_hang(doctor):
    visit = doctor(before="os.environ['GPUCOMM_EMULATOR_FAULTS'] = 'cuEventQuery=700@3' * rank")
    assert visit.status != 0
    assert {"failed", "works"} == set(visit.outcomes(1, 0).values())
    assert set(visit.outcomes(0, 0).values()) == {"works"}
    assert "ILLEGAL_ADDRESS" in visit.text


@pytest.mark.needs("one node")
@launches
def test_a_setting_on_one_rank_that_leaves_no_route_is_a_problem(doctor):
    visit = doctor(before="os.environ['GPUCOMM_ROUTES'] = ('inline,ipc', 'inline,staged')[rank]")
    assert visit.status != 0
    assert visit.outcomes(0, 1)["any route"] == visit.outcomes(1, 0)["any route"] == "failed"
    assert "unset GPUCOMM_ROUTES" in visit.finding("ipc was refused")["cure"]


@launches
def test_ranks_that_cannot_agree_are_told_so(doctor):
    visit = doctor(before="os.environ['GPUCOMM_INLINE_LIMIT'] = ('8K', '16K')[rank]")
    assert visit.status != 0
    assert "same settings" in visit.finding("GPUCOMM_INLINE_LIMIT must be the same")["cure"]


@launches
def test_a_rank_without_a_gpu_still_gets_host_messages(doctor):
    visit = doctor(before="if rank: os.environ['GPUCOMM_DRIVER'] = 'none'")
    assert visit.status != 0
    assert visit.outcomes(0, 1) == visit.outcomes(1, 1) == {"host": "works"}
    assert visit.links[0, 0]["route"] == "local"
    assert visit.finding("no CUDA driver")["pairs"] == [[1, 1]]


@launches
def test_ranks_that_mpi_puts_on_two_nodes_are_staged(doctor):
    if "MPICH" not in gpucomm("info").stdout:
        pytest.skip("only MPICH can take one machine for two")
    visit = doctor(MPIR_CVAR_NUM_CLIQUES="2")
    assert (visit.status, visit.links[0, 1]["route"]) == (0, "staged")
    assert "they are on one machine" in visit.finding("ipc was refused: MPI places")["cure"]


@pytest.mark.needs("one node")
@launches
def test_a_stuck_rank_ends_the_run_and_the_transfer_is_named(doctor):
    # Only the rounds get the short limit, which a busy machine could miss while starting up.
    stuck = """
from gpucomm._cli import machine
machine.load_mpi()
from gpucomm._cli.doctor.probe import Prober
usual = Prober._attempt
def attempt(self, link, name, carries):
    if name == "bounce":
        self._dog._seconds = 1
        self._dog.begin("a step")
        time.sleep(600 * rank)
    return usual(self, link, name, carries)
Prober._attempt = attempt
"""
    visit = doctor(before=stuck)
    assert visit.status != 0
    assert visit.finding("from rank 0 to rank 1 by bounce did not finish in 1 s")["kind"] == "hang"


def test_a_launcher_whose_ranks_mpi_does_not_see_is_named(tmp_path):
    # What a process finds under a launcher whose protocol its MPI does not speak.
    foreign = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "0"}
    result = gpucomm("doctor", "--json", tmp_path / "d.json", **foreign)
    visit = Visit(result.returncode, result.stdout, tmp_path / "d.json", result.stderr)
    found = visit.finding("another MPI")
    assert result.returncode == 1
    assert "started 4 processes" in found["text"]
    assert "MPI4PY_LIBMPI" in found["cure"]
    assert ("if MPI fails now" in result.stderr) == ("MPICH" in found["text"])


def test_the_cure_for_refused_ipc_follows_the_surroundings():
    one = Rank(0, 0, "a", "boot", "pid:[1]", False, [0], {"uuid": "A"}, "", ["A", "B"], [], {})
    two = dataclasses.replace(one, rank=1, gpu={"uuid": "B"})
    reason = Cause("whatever its words", "ipc failed", 217)
    assert "nvidia-smi topo" in cures.cure_for(reason, one, two)
    blind = dataclasses.replace(two, visible_gpus=["B"])
    assert "nvidia-smi topo" in cures.cure_for(reason, one, blind)
    contained = dataclasses.replace(two, pid_namespace="pid:[2]")
    assert "different PID namespaces" in cures.cure_for(reason, one, contained)
    assert "WSL" in cures.cure_for(reason, dataclasses.replace(one, is_wsl=True), two)
    far = dataclasses.replace(two, node=1, boot_id="other")
    obstacle = routes.obstacle(route_table.ROUTES[route_table.NAMES.index("ipc")], one, far)
    assert cures.cure_for(obstacle, one, far).startswith("none is needed")
    assert [finding.kind for finding in cures.of_ranks([one, two])] == ["binding"]
    assert cures.of_ranks([one, dataclasses.replace(two, cores=[1])]) == []
    (finding,) = cures.of_ranks([one, dataclasses.replace(one, rank=1, cores=[1])])
    assert finding.text == "ranks share a GPU while another stands idle"


def test_a_large_job_gets_ranges_in_place_of_a_grid():
    def route(source, dest):
        return "local" if source == dest else "ipc" if source // 8 == dest // 8 else "staged"

    links = [Link(source, dest, route(source, dest)) for source in range(16) for dest in range(16)]
    lines = list(summary.route_lines(links, 16))
    assert "  from 2  ipc to 0-1,3-7; local to 2; staged to 8-15" in lines


@pytest.mark.emulator
@pytest.mark.needs("one node")
@launches
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("corrupt-peer-loads", "collective took a fallback"),
        ("cuIpcGetMemHandle=801", "sharing was"),
    ],
)
def test_collectives_and_sharing_have_findings_of_their_own(doctor, fault, words):
    visit = doctor(GPUCOMM_EMULATOR_FAULTS=fault)
    assert visit.status == 0 and any(words in each["text"] for each in visit.results["findings"])


@pytest.mark.emulator
@pytest.mark.needs("one node")
@launches
def test_at_the_default_sizes_its_own_buffers_cause_no_finding():
    result = gpucomm("doctor")
    assert "collective    works: 2" in result.stdout and "fallback" not in result.stdout
