import random as random_module

import pytest

from tests.fuzz.inputs import SEED


@pytest.fixture
def random(request, record_property, count):
    record_property("inputs", count)
    return random_module.Random(f"{SEED} {request.node.originalname}")


def pytest_terminal_summary(terminalreporter):
    counts = {
        report.nodeid.partition("[")[0]: dict(report.user_properties)["inputs"]
        for report in terminalreporter.getreports("passed")
        if report.nodeid.startswith("tests/fuzz/") and "inputs" in dict(report.user_properties)
    }
    if counts:
        terminalreporter.section(f"{sum(counts.values())} inputs fuzzed, with FUZZ_SEED={SEED}")
        for name, count in counts.items():
            terminalreporter.line(f"{count:>9} {name}")
