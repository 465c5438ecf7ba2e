import importlib.util
import os
from pathlib import Path

import pytest

from gpucomm._cli.launch import run_ranks
from tests.support.environment import route_taken_for

pytestmark = pytest.mark.compact

EXAMPLES = Path(__file__).parents[1] / "examples"


def array_kind():
    on_cupy = os.environ["GPUCOMM_DRIVER"] != "emulated" and importlib.util.find_spec("cupy")
    return "CuPy" if on_cupy else "DeviceArray"


@pytest.mark.mpi(launches_itself=True)
@pytest.mark.parametrize(("ranks", "columns", "route"), [(2, 16384, "ipc"), (3, 64, "inline")])
def test_halo_exchange_matches_numpy(capfd, ranks, columns, route):
    arguments = [str(EXAMPLES / "halo_exchange.py"), f"--columns={columns}", "--steps=6"]
    assert run_ranks(ranks, arguments, timeout=60) == 0
    verdict, routes = capfd.readouterr().out.splitlines()
    assert verdict == f"6 steps on {array_kind()}, {ranks} ranks: the result matches NumPy's."
    assert route_taken_for(route) in routes


@pytest.mark.mpi(launches_itself=True)
def test_gradient_averaging_matches_numpy(capfd):
    assert run_ranks(3, [str(EXAMPLES / "gradient_averaging.py"), "--steps=3"], timeout=60) == 0
    verdict = f"3 steps on {array_kind()}, 3 ranks: the result matches NumPy's.\n"
    assert capfd.readouterr().out == verdict


@pytest.mark.mpi(launches_itself=True)
@pytest.mark.parametrize(("ranks", "height", "width"), [(3, 1000, 700), (3, 2, 5)])
def test_transpose_matches_numpy(capfd, ranks, height, width):
    arguments = [str(EXAMPLES / "transpose.py"), f"--height={height}", f"--width={width}"]
    assert run_ranks(ranks, arguments, timeout=60) == 0
    verdict = f"{height} x {width}, {ranks} ranks: the result matches NumPy's.\n"
    assert capfd.readouterr().out == verdict


@pytest.mark.mpi(launches_itself=True)
def test_conjugate_gradients_find_the_solution(capfd):
    arguments = [str(EXAMPLES / "conjugate_gradient.py"), "--rows=3", "--columns=7"]
    assert run_ranks(3, arguments, timeout=60) == 0
    verdict = f" steps on {array_kind()}, 3 ranks: the solution is right.\n"
    assert capfd.readouterr().out.endswith(verdict)
