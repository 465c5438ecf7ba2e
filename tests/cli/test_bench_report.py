"""Targets, plots and the MPI's own device path, which the benchmarks have in common."""

import pytest

from gpucomm._cli.bench import plot, targets
from gpucomm._cli.bench.measure import Ratio, Timing
from gpucomm._cli.bench.report import as_json
from gpucomm._cli.bench.targets import Target
from tests.cli.command import assert_one_line_error, gpucomm

GPU = {"emulated": False, "nodes": 1}


def timings(**medians):
    return {name: Timing(median, median, median, 5, 1) for name, median in medians.items()}


@pytest.mark.parametrize(
    ("figure", "relation", "verdict"),
    [
        (1.0, "at most", "holds"),
        (1.04, "at most", "missed, within the noise"),
        (1.1, "at most", "MISSED"),
        (1.1, "at least", "holds"),
        (0.97, "at least", "missed, within the noise"),
        (0.9, "at least", "MISSED"),
    ],
)
def test_verdicts(figure, relation, verdict):
    assert Target("work", "ratio", figure, relation, 1, noise=0.05).verdict == verdict


def test_the_targets_of_messages_are_judged_only_where_they_apply():
    by_size = {
        8: timings(gpucomm=3, staging=4, copy=1),
        1 << 18: timings(gpucomm=10, staging=5, copy=1),
        1 << 30: timings(gpucomm=10, staging=400, copy=8),
    }
    judged = targets.of_messages(by_size, GPU)
    assert [(target.figure, target.bound, target.verdict) for target in judged] == [
        (0.8, 0.85, "MISSED"),
        (40, 30, "holds"),
        (2, 1.05, "MISSED"),
        (0.75, 1, "holds"),
    ]
    assert "at worst (256 KiB)" in judged[2].line()
    assert "0.750 (target: at most 1, aim 0.7): holds" in judged[3].line()
    for change, unjudged in (({"nodes": 2}, 2), ({"emulated": True}, 4)):
        verdicts = [target.verdict for target in targets.of_messages(by_size, GPU | change)]
        assert sum(verdict.startswith("not judged") for verdict in verdicts) == unjudged


def test_the_staged_route_is_held_against_its_slowest_leg():
    by_size = {256 << 20: timings(gpucomm=10, download=2, MPI=9.5, upload=3)}
    (target,) = targets.of_staged_route(by_size, GPU)
    assert (target.figure, target.verdict) == (0.95, "holds")


def test_a_plot_names_the_hardware_and_every_contender(tmp_path):
    pytest.importorskip("matplotlib")
    seconds = as_json(timings(ours=1e-6, theirs=2e-6))
    rows = [{"work": "Bcast", "size": size, "seconds": seconds} for size in (8, 1 << 20)]
    rows += [{"face": "u[1]", "seconds": seconds}, {"work": "untimed", "size": 8, "seconds": {}}]
    plot.draw(tmp_path / "plot.svg", {"heading": ["Hardware: some GPU"], "rows": rows})
    picture = (tmp_path / "plot.svg").read_text()
    assert all(word in picture for word in ("some GPU", "ours", "theirs", "1 MiB", "u[1]"))
    assert "untimed" not in picture


def test_a_plot_of_sizes_has_a_panel_of_rates_with_the_routes(tmp_path):
    pytest.importorskip("matplotlib")
    seconds = as_json(timings(ours=1e-6))
    routes = {8: "inline", 64: "inline", 1 << 20: "ipc"}
    rows = [{"size": size, "route": route, "seconds": seconds} for size, route in routes.items()]
    plot.draw(tmp_path / "plot.svg", {"heading": [], "rows": rows})
    picture = (tmp_path / "plot.svg").read_text()
    assert [picture.count(word) for word in ("GB/s", " inline -->", " ipc -->")] == [1, 1, 1]


def test_a_noisy_ratio_is_marked():
    steady, noisy = Timing(2, 1.98, 2.02, 25, 1), Timing(1, 0.7, 1.3, 5, 1)
    assert "?" not in str(Ratio(steady, steady))
    assert Ratio(steady, noisy) == 2 and str(Ratio(steady, noisy)).endswith("?")
    assert "?" in Target("work", "time", 1.0, "at most", 2, noise=0.2).line()


def test_a_plot_that_cannot_be_drawn_is_refused_before_the_run(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['matplotlib'] = None")
    result = gpucomm("bench", "p2p", "--plot", tmp_path / "p.png", python_path=tmp_path)
    assert_one_line_error(result, "gpucomm[plot]")
    assert_one_line_error(gpucomm("bench", "p2p", "--plot", tmp_path / "p.txt"), ".png")


@pytest.mark.mpi(launches_itself=True)
def test_the_mpis_device_path_runs_or_is_refused_once():
    result = gpucomm("bench", "p2p", "--mpi-device", "--max-size=8", "--time=0.1")
    if result.returncode == 0:
        assert "vs MPI device" in result.stdout
    else:
        assert result.stderr.count("does not report CUDA support") == 1, result.stderr
        assert result.stdout == ""
