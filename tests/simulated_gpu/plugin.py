"""Run tests marked `gpu` on the simulator:  python -m pytest -p tests.simulated_gpu.plugin -m gpu FILE"""

import pytest

from tests import ranks
from tests.simulated_gpu import run_on_simulated_gpus, violations
from tests.simulated_gpu.installation import install_simulator

install_simulator(device_count=1)
ranks.run_ranks = lambda world_size, log, function, *arguments: run_on_simulated_gpus(world_size, function, *arguments)


@pytest.fixture(autouse=True)
def violation_check():
    violations.reported.clear()
    yield
    assert not violations.reported
