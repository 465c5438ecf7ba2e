import random as random_module

import pytest

from tests.fuzz.inputs import SEED


@pytest.fixture
def random(request, record_property, count):
    record_property("inputs", count)
    return random_module.Random(f"{SEED} {request.node.originalname}")
