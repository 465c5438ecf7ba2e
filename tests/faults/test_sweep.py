"""Whichever driver call fails: right data, or an error that names it. Never a hang or a leak."""

import time

import pytest

from tests.faults import scenarios
from tests.faults.sweep import ILLEGAL_ADDRESS, OUT_OF_MEMORY, UNKNOWN, Sweep

pytestmark = [pytest.mark.emulator, pytest.mark.timeout(700)]

EVERY_CODE = (OUT_OF_MEMORY, UNKNOWN, ILLEGAL_ADDRESS)
STAGED_ONLY = scenarios.ENVIRONMENT | {"GPUCOMM_ROUTES": "inline,staged"}
# What is swept at first use and in the steady state, and what in the steady state alone.
GROUPS = {
    "inline": ("Inline", "InlineBehindWork InlineUnordered FromHost"),
    "direct": ("Ipc OnStream Local", "IpcBehindWork"),
    "vmm": ("Vmm VmmAllreduceInPlace", ""),
    "bounce": ("Bounce", "BounceThroughWaitall"),
    "staged": ("Staged", "StagedThroughWaitall ToHost"),
    "strided": ("Strided", "StridedInline StridedOnStream StridedFromStream"),
    "objects": ("Objects", ""),
    "small collectives": ("SmallAllreduce", "SmallBcast"),
    "large collectives": ("LargeAllreduce", "AllreduceThroughWaitall LargeBcast"),
    "direct collectives": ("AllreduceInPlace", "AllreduceThroughStandIns Alltoallv"),
    "queued messages": ("QueuedSmall QueuedLarge", "QueuedStrided QueuedFromPool"),
    "queued collectives": ("QueuedAllreduce", "QueuedThroughStandIns QueuedNeighbours"),
}


def sweep(comm, names, codes, first_use):
    for name in names.split():
        counts = [Sweep(comm, getattr(scenarios, name), code, first_use).run() for code in codes]
        injected, errors = map(sum, zip(*counts, strict=True))
        assert injected >= errors > 0
        if comm.rank == 0:
            state = "first use" if first_use else "steady"
            print(f"{injected} faults injected, {errors} gave errors: {name}, {state}", flush=True)
    time.sleep(0.2)  # for the launcher to forward that


@pytest.mark.mpi(env=scenarios.ENVIRONMENT, timeout=240)
@pytest.mark.needs("a progress thread")
def test_the_main_paths(comm):
    sweep(comm, "InlineBehindWork StridedFromStream", [ILLEGAL_ADDRESS], first_use=False)
    sweep(comm, "Bounce Vmm SmallAllreduce AllreduceInPlace Sharing", [UNKNOWN], first_use=False)
    sweep(comm, "QueuedSmall QueuedAllreduce", [ILLEGAL_ADDRESS], first_use=False)
    sweep(comm, "Ipc", [OUT_OF_MEMORY], first_use=True)


@pytest.mark.slow
@pytest.mark.mpi(timeout=600)
@pytest.mark.parametrize("first_use", [False, True], ids=["steady", "first use"])
@pytest.mark.parametrize(
    ("group", "env"),
    [
        pytest.param(group, STAGED_ONLY if group == "staged" else scenarios.ENVIRONMENT, id=group)
        for group in GROUPS
    ],
)
def test_every_call_at_every_position(comm, group, env, first_use):
    always, when_steady = GROUPS[group]
    sweep(comm, always if first_use else f"{always} {when_steady}", EVERY_CODE, first_use)


@pytest.mark.slow
@pytest.mark.mpi(env=scenarios.ENVIRONMENT, timeout=600)
def test_every_call_of_sharing(comm):
    """Each open maps anew, so first use covers the steady state too."""
    sweep(comm, "Sharing SharingACopy SharingVmm", EVERY_CODE, first_use=True)
