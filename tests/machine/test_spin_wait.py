import os
import subprocess
import sys

import joblib
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux" or joblib.cpu_count() < 2, reason="needs Linux and two cores")

CONTENTION_SCRIPT = """
import os, resource, subprocess, sys, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import torch
from wikikg_scale.machine.runtime import use_device_and_threads

def count_context_switches():
    '''Count the voluntary context switches over 100 parallel regions separated by short serial work.'''
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(100):
        tensor.add_(1)
        sum(range(3000))
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before

tensor = torch.zeros(1 << 17)
torch.set_num_threads(2)
competitors = [subprocess.Popen(["timeout", "300", "sh", "-c", "while :; do :; process"]) for _ in range(2)]
try:
    with use_device_and_threads(torch.device("cpu"), 2):
        print(any(count_context_switches() > 80 for _ in range(100)))
finally:
    for competitor in competitors:
        competitor.terminate()
print(any(count_context_switches() < 50 for _ in range(100)))
"""


def test_idle_threads_sleep_under_contention_and_spin_afterwards():
    environment = {name: x for name, x in os.environ.items() if "OMP_" not in name}
    process = subprocess.run([sys.executable, "-c", CONTENTION_SCRIPT], env=environment, capture_output=True, text=True)
    assert process.stdout.split() == ["True", "True"], process.stderr
