"""Reading settings from the environment."""

import math
import os
import re
import runpy
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from gpucomm import SettingError
from gpucomm._base import settings

seeded = hypothesis_settings(derandomize=True, deadline=None, database=None)


@pytest.fixture
def read(monkeypatch):
    """The settings that a new process would have with only these variables set."""

    def read_afresh(**variables):
        for name in [name for name in os.environ if name.startswith("GPUCOMM_")]:
            monkeypatch.delenv(name)
        for name, text in variables.items():
            monkeypatch.setenv(name, text)
        return runpy.run_path(settings.__file__)

    return read_afresh


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("0", 0),
        ("4096", 4096),
        ("12B", 12),
        ("64M", 64 << 20),
        ("64MiB", 64 << 20),
        (" 64 mb ", 64 << 20),
        ("1g", 1 << 30),
        ("1.5k", 1536),
        ("2T", 2 << 40),
    ],
)
def test_sizes(text, size):
    assert settings.parse_size(text) == size


@seeded
@given(st.integers(0, 2**20), st.sampled_from("kKmMgGtT"), st.sampled_from(["", "b", "iB"]))
def test_every_unit_is_a_power_of_1024(number, unit, ending):
    power = "kmgt".index(unit.lower()) + 1
    assert settings.parse_size(f"{number}{unit}{ending}") == number * 1024**power


@seeded
@given(st.text("0123456789.-+e kMiBx\n", max_size=30))
def test_any_text_is_a_size_or_a_value_error(text):
    try:
        size = settings.parse_size(text)
    except ValueError as error:
        assert "size" in str(error)
    else:
        assert 0 <= size < 2**62


def test_values_are_read(read):
    found = read(
        GPUCOMM_PINNED_LIMIT="1g",
        GPUCOMM_ROUTES="Staged, ipc",
        GPUCOMM_LOG="DEBUG",
        GPUCOMM_OPEN_TIMEOUT="0.25",
    )
    assert (found["PINNED_LIMIT"], found["OPEN_TIMEOUT"]) == (1 << 30, 0.25)
    assert (found["ROUTES"], found["LOG"]) == (("ipc", "staged"), "debug")


@pytest.mark.parametrize(
    ("name", "texts", "value"),
    [
        ("DRIVER", "Emulated EMULATED emulator", "emulated"),
        ("DRIVER", "None off", "none"),
        ("DRIVER", "/opt/Emulated", "/opt/Emulated"),
        ("NVTX", "true True YES on 1", True),
        ("NVTX", "false No OFF 0", False),
        ("LOG", "warn WARN Warning", "warning"),
        ("LOG", "critical", "error"),
        ("LOG", "TRACE", "debug"),
        ("REPORT_WAITS", "0 0.0 0s off never inf", None),
        ("REPORT_WAITS", "1 1s", 1),
        ("OPEN_TIMEOUT", "inf Infinity never 1e18", math.inf),
        ("ANSWER_TIMEOUT", "inf", math.inf),
        ("ANSWER_TIMEOUT", "2.5s", 2.5),
    ],
)
def test_a_value_means_what_people_mean_by_it(read, name, texts, value):
    for text in texts.split():
        assert read(**{f"GPUCOMM_{name}": text})[name] == value, text


def test_the_emulators_settings_are_known():
    source = "".join(path.read_text() for path in Path(settings.__file__).parents[1].rglob("*.c"))
    assert set(re.findall(r'"(GPUCOMM_EMULATOR_\w+)"', source)) == set(settings.EMULATOR_NAMES)


def test_a_blank_value_means_the_default(read):
    defaults = [setting.value for setting in read()["TABLE"]]
    blanks = {setting.name: " " for setting in settings.TABLE}
    assert [setting.value for setting in read(**blanks)["TABLE"]] == defaults


def test_each_setting_is_declared_once_with_help():
    names = [setting.name for setting in settings.TABLE]
    assert len(set(names)) == len(names)
    assert all(setting.name.startswith("GPUCOMM_") and setting.help for setting in settings.TABLE)


@pytest.mark.parametrize(
    ("name", "text", "cure"),
    [
        ("GPUCOMM_PINNED_LIMIT", "lots", "such as 4096"),
        ("GPUCOMM_PINNED_LIMIT", "-1", "such as 4096"),
        ("GPUCOMM_PINNED_LIMIT", "1e6", "such as 4096"),
        ("GPUCOMM_IPC_CACHE_LIMIT", "9" * 400, "too large"),
        ("GPUCOMM_INLINE_LIMIT", "1", "from 3360"),
        ("GPUCOMM_CHUNK_SIZE", "1T", "to 1GiB"),
        ("GPUCOMM_PIPELINE_DEPTH", "0", "from 1 to 8"),
        ("GPUCOMM_PIPELINE_DEPTH", "9", "from 1 to 8"),
        ("GPUCOMM_ROUTES", "ipc,fast", "staged"),
        ("GPUCOMM_ROUTES", ",", "staged"),
        ("GPUCOMM_LOG", "loud", "debug"),
        ("GPUCOMM_OPEN_TIMEOUT", "nan", "seconds"),
        ("GPUCOMM_ANSWER_TIMEOUT", "0", "seconds"),
        ("GPUCOMM_ANSWER_TIMEOUT", "soon", "seconds"),
        ("GPUCOMM_ANSWER_TIMEOUT", "-inf", "seconds"),
        ("GPUCOMM_REPORT_WAITS", "-1", "seconds"),
        ("GPUCOMM_REPORT_WAITS", "5ms", "seconds"),
        ("GPUCOMM_NVTX", "maybe", "true"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_value_is_named_with_what_was_expected(read, name, text, cure):
    with pytest.raises(SettingError, match=f"{name}='{text}' cannot be read: .*{cure}"):
        read(**{name: text})


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    for setting in settings.TABLE:
        default = f"`{setting.default}`" if setting.default else "unset"
        assert f"| `{setting.name}` | {default} | {setting.help} |" in manual
