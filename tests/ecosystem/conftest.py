import sys

import pytest


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    if (accelerate := sys.modules.get("accelerate")) is not None:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()
