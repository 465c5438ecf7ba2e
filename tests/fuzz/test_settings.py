"""Any text in any setting gives a usable value, or an error that names the setting."""

import math
from pathlib import Path

import pytest

import gpucomm
from gpucomm._base import settings
from tests.fuzz.inputs import EDGES, inputs

PIECES = (
    *map(str, EDGES),
    *settings.DEVICE_ROUTES,
    *settings.LOG_LEVELS,
    *"k M GiB t B i . , - + _ e E9 e999 nan inf 0x10 0.0001 ² ٣ \u212a \u0130 \udcff % {}".split(),  # noqa: SIM905
    *(" ", "\t", "\n", "9" * 400, "1" * 5000),
)
SOURCE = compile(Path(settings.__file__).read_text(), settings.__file__, "exec")


@inputs(1500)
def test_any_text(random, count):
    accepted = 0
    for _ in range(count):
        usual = random.choice(settings.TABLE)
        text = "".join(random.choices((*PIECES, usual.default), k=random.randint(1, 3)))
        module = {"__name__": settings.__name__}
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(usual.name, text)
            try:
                exec(SOURCE, module)
            except gpucomm.SettingError as error:
                assert str(error).startswith(f"{usual.name}=")
                assert "expected" in str(error) or "too large" in str(error)
                continue
        accepted += 1
        value = next(setting.value for setting in module["TABLE"] if setting.name == usual.name)
        if isinstance(value, int | float):  # each must fit the C variable that takes it
            is_for_ever = value == math.inf and isinstance(usual.value, float)
            assert 0 <= value < 2**63 or is_for_ever, (usual.name, text)
        else:
            assert type(value) is type(usual.value), (usual.name, text)
    assert 0 < accepted < count
