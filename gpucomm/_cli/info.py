"""``gpucomm info``. It starts no MPI job, makes no CUDA context, and needs neither to exist."""

import argparse
import platform
from collections.abc import Iterator
from typing import Any

import mpi4py

from gpucomm._base import settings
from gpucomm._base.errors import GpucommError
from gpucomm._cli import frameworks, launch, machine, output
from gpucomm._driver import table
from gpucomm._driver.devices import can_reach


def configure(parser: argparse.ArgumentParser) -> None:
    output.add_json_option(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    facts = {
        "gpucomm": machine.version(),
        "python": platform.python_version(),
        "driver": _driver(),
        "mpi": _mpi(),
        "frameworks": frameworks.installed(),
        "settings": {
            setting.name: {"value": setting.text, "default": setting.default, "help": setting.help}
            for setting in settings.TABLE
        },
        "unknown_settings": settings.unknown_names(),
    }
    output.say(*_lines(facts))
    output.write_json(options.json, facts)
    return 0


def _driver() -> dict[str, Any]:
    facts: dict[str, Any] = {
        "library": table.library(),
        "emulated": machine.is_emulated(),
        "cuda": machine.cuda_version(),
        "capabilities": table.capabilities(),
        "devices": [],
        "problem": None,
    }
    try:
        facts["devices"] = machine.require_devices()
        ordinals = range(len(facts["devices"]))
        for own, device in enumerate(facts["devices"]):
            device["reaches"] = [it for it in ordinals if it != own and can_reach(own, it)]
    except GpucommError as error:
        facts["problem"] = str(error)
    return facts


def _mpi() -> dict[str, Any]:
    facts: dict[str, Any] = dict.fromkeys(["name", "standard", "launcher", "problem"])
    facts |= {"mpi4py": mpi4py.__version__, "capabilities": {}}
    try:
        facts["name"] = machine.mpi_name()
        facts["standard"] = "{}.{}".format(*machine.load_mpi().Get_version())
        from gpucomm._mpi import table as mpi_table  # it loads MPI

        facts["capabilities"] = mpi_table.capabilities()
        facts["launcher"] = launch.find_mpiexec()
    except GpucommError as error:
        facts["problem"] = str(error)
    return facts


def _reach(ordinals: list[int]) -> str:
    return f"; reaches {', '.join(map(str, ordinals)) or 'no other GPU'}"


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    driver, mpi = facts["driver"], facts["mpi"]
    yield f"gpucomm {facts['gpucomm']}, Python {facts['python']}"
    yield ""
    library = machine.EMULATOR_CAVEAT if driver["emulated"] else driver["library"]
    yield f"Driver: {library or 'none'}"
    devices = {
        f"device {device['ordinal']}": (
            f"{device['name']}, {output.size_text(device['total_memory'])}, {device['uuid']}"
            + (_reach(device["reaches"]) if len(driver["devices"]) > 1 else "")
        )
        for device in driver["devices"]
    }
    yield from _details({"CUDA": driver["cuda"], **devices}, driver)
    yield ""
    yield f"MPI: {mpi['name'] or 'none'}"
    yield from _details({key: mpi[key] for key in ("standard", "mpi4py", "launcher")}, mpi)
    yield ""
    yield "Frameworks, and the allocators that the environment gives them:"
    for name, it in facts["frameworks"].items():
        versions = ", ".join(map(" ".join, it["versions"].items()))
        route = "ipc" if it["is_exportable"] else "bounce, since it cannot be exported"
        yield f"  {name:<10}{versions}: {it['allocator']}, which takes {route}"
    if not facts["frameworks"]:
        yield "  none is installed"
    yield ""
    yield "Settings (* differs from the default):"
    width = max(map(len, facts["settings"]))
    for name, setting in facts["settings"].items():
        mark = " " if setting["value"] == setting["default"] else "*"
        yield f"{mark} {name:<{width}}  {setting['value'] or '(unset)'}"
    for name, nearest in facts["unknown_settings"].items():
        yield f"? {name:<{width}}  is not a setting; the nearest is {nearest}"


def _details(rows: dict[str, Any], part: dict[str, Any]) -> Iterator[str]:
    capabilities = part["capabilities"].items()
    rows = rows | {
        "has": ", ".join(name for name, present in capabilities if present),
        "lacks": ", ".join(name for name, present in capabilities if not present),
        "problem": part["problem"],
    }
    return (f"  {label:<10}{value}" for label, value in rows.items() if value)
