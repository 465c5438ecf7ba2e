import json
import subprocess

import pytest

from gpucomm._base import settings
from gpucomm._cli.bench import sweep
from gpucomm._cli.bench.measure import Timing
from gpucomm._cli.bench.sweep_trial import THRESHOLDS
from gpucomm._cli.launch import find_mpiexec
from tests.cli.command import assert_one_line_error, gpucomm


def trials(spread=0.0, **seconds):
    def timing(median):
        return Timing(median, median * (1 - spread), median * (1 + spread), 25, 1)

    return [sweep.Trial(name.strip("_"), {"case": timing(each)}) for name, each in seconds.items()]


@pytest.mark.parametrize(
    ("tried", "value", "remark"),
    [
        (trials(old=10, a=12, b=8, old_=10), "b", "20% less time than old"),
        (trials(old=9, a=12, b=8.5, old_=11), "old", "within the noise"),
        (trials(0.3, old=10, a=12, b=8, old_=10), "old", "within the noise"),
        (trials(old=10, a=9.9, old_=10), "old", "within the noise"),
        (trials(old=10, a=10.1, old_=10), "old", "a took as long"),
        (trials(old=10, a=15, b=20, old_=10), "old", "a took 50% more time"),
    ],
)
def test_a_value_replaces_the_one_in_force_only_when_it_beats_the_noise(tried, value, remark):
    choice = sweep.choose(tried)
    assert choice["value"] == value
    assert remark in choice["remark"]


@pytest.mark.parametrize(("again", "value"), [(7.2, "b"), (9, "old"), (11, "old")])
def test_a_lead_has_to_last_through_a_second_job(again, value):
    assert sweep.choose(trials(old=10, a=12, b=7, old_=10), *trials(b=again))["value"] == value


def test_every_threshold_is_a_setting_whose_default_is_among_the_values():
    defaults = {setting.name: setting.default for setting in settings.TABLE}
    assert all(defaults[threshold.name] in threshold.values for threshold in THRESHOLDS)


@pytest.mark.mpi(launches_itself=True)
@pytest.mark.emulator  # on a GPU, ci/gpu runs the sweep itself
def test_settings_share_jobs_and_reach_ranks_through_a_launcher_that_drops_them(tmp_path):
    names = ["GPUCOMM_PIPELINE_DEPTH", "GPUCOMM_COLLECTIVE_LIMIT"]
    launcher = f"env -u {names[0]} -u {names[1]} {find_mpiexec()} -n 2"
    # Each rank notes the settings that it ended up with.
    (tmp_path / "sitecustomize.py").write_text(
        "import atexit, os\n"
        f"note = lambda: print(*map(os.environ.get, {names}), file=open('{tmp_path}/seen', 'a'))\n"
        "atexit.register(note)\n"
    )
    options = ["--only=pipeline_depth,collective_limit", "--max-size=2M", "--time=0.01"]
    options += [f"--launcher={launcher}", f"--json={tmp_path}/sweep.json"]
    result = gpucomm("bench", "sweep", *options, python_path=tmp_path)
    assert result.returncode == 0, result.stderr
    figures = json.loads((tmp_path / "sweep.json").read_text())
    tried = [[row["value"] for row in figures["rows"] if row["work"] == name] for name in names]
    assert tried[0][:6] == ["4", "2", "3", "6", "8", "4"]
    jobs = zip(tried[0][:6], tried[1][:6], strict=True)  # a seventh may repeat a leader
    on_each_rank = [" ".join(values) for values in jobs for _ in range(2)]
    seen = (tmp_path / "seen").read_text().splitlines()
    assert [line for line in seen if "None" not in line][:12] == on_each_rank

    assert "# For the emulator only" in result.stdout
    lines = [line for line in result.stdout.splitlines() if line.startswith("export ")]
    script = "\n".join([*lines, f"echo ${names[0]} ${names[1]}"])
    exported = subprocess.check_output(["sh", "-c", script], text=True).split()
    assert exported == [figures["best"][name]["value"] for name in names]


def test_inside_a_job_it_says_to_name_the_launcher():
    assert_one_line_error(gpucomm("bench", "sweep", PMI_RANK="0"), "--launcher")
    assert_one_line_error(gpucomm("bench", "sweep", "--launcher=no-such-srun"), "no-such-srun")
