"""A rank that fails before MPI has started leaves no other waiting."""

import pytest

pytestmark = pytest.mark.mpi(launches_itself=True)

# Becomes `python *arguments`, with one more variable on rank 1.
SPOIL = """
import os, sys
name, value, *arguments = sys.argv[1:]
if (os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]) == "1":
    os.environ[name] = value
os.execv(sys.executable, [sys.executable, *arguments])
"""
BAD_SIZE = ("GPUCOMM_PINNED_LIMIT", "lots")


@pytest.mark.parametrize("setting", [BAD_SIZE, ("GPUCOMM_DRIVER", "/no/such/lib.so")], ids=min)
@pytest.mark.parametrize(
    "command",
    [
        "import.py",
        "plain_first.py",
        "-m gpucomm run plain.py",
        "-m gpucomm demo",
        "-m gpucomm info",
    ],
)
def test_a_bad_setting_on_one_rank_ends_the_job(jobs, command, setting):
    jobs.write("import.py", "from gpucomm import MPI")
    jobs.write("plain.py", "from mpi4py import MPI")
    jobs.write("plain_first.py", "from mpi4py import MPI; from gpucomm import MPI")
    outcome = jobs.launch("-c", SPOIL, *setting, *command.split())
    assert outcome.status != 0
    assert f"{setting[0]}=" in outcome.errors and setting[1] in outcome.errors


def test_a_command_that_one_rank_cannot_start_ends_the_job(jobs):
    outcome = jobs.launch(
        "-c", SPOIL, "GPUCOMM_DRIVER", "none", "-m", "gpucomm", "bench", "collectives"
    )
    assert outcome.status != 0 and "no CUDA driver" in outcome.errors


def test_the_job_ends_even_if_the_others_never_start_mpi(jobs):
    outcome = jobs.launch("-c", SPOIL, *BAD_SIZE, "-c", "import gpucomm")
    assert outcome.status != 0 and "gpucomm.SettingError" in outcome.errors


def test_a_program_that_catches_the_error_goes_on_without_mpi(jobs):
    script = jobs.write(
        "program.py",
        """
        import atexit, sys
        atexit.register(lambda: print(f"<{'mpi4py.MPI' in sys.modules}>"))
        try:
            import gpucomm
        except ValueError as error:
            print(type(error).__name__)
        """,
    )
    outcome = jobs.launch("-c", SPOIL, *BAD_SIZE, script)
    assert outcome.status == 0, outcome.errors
    assert (outcome.output.count("SettingError"), outcome.output.count("<False>")) == (1, 2)
