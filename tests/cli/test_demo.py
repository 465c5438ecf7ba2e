import pytest

from gpucomm._cli.launch import run_ranks
from tests.cli.command import assert_one_line_error, gpucomm
from tests.support.environment import route_taken_for

pytestmark = pytest.mark.mpi(launches_itself=True)


@pytest.mark.compact
def test_without_a_gpu_the_demo_picks_the_emulator_and_says_so_first():
    result = gpucomm("demo", GPUCOMM_DRIVER="none")
    assert result.returncode == 0, result.stderr
    lines = result.stdout.splitlines()
    assert lines[0].startswith("No GPU was found, so this runs on the CUDA emulator")
    routes = [line.split()[2] for line in lines if line.endswith("correct")]
    assert routes == ["inline"] * 2 + [route_taken_for("ipc")] * 2


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_demo_joins_a_job_of_two_ranks_or_more(capfd, ranks):
    status = run_ranks(ranks, ["-m", "gpucomm", "demo"], timeout=60)
    output = capfd.readouterr()
    assert (status == 0) == (ranks > 1)
    assert output.out.count("Every array arrived intact") == (ranks > 1)
    assert ("two ranks are needed" in output.err) == (ranks == 1)
    assert "Traceback" not in output.err


def test_the_demo_says_how_to_get_an_mpi(tmp_path):
    assert_one_line_error(gpucomm("demo", MPI4PY_LIBMPI=str(tmp_path)), "pip install mpich")
