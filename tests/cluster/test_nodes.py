"""Two nodes whose hostnames resolve to 127.0.0.1, simulated with private network namespaces."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from torch.distributed.run import config_from_args, parse_args

from tests.faults.runs import REPOSITORY

TWO_NODES = REPOSITORY / ".ci/two-nodes"
JOIN_SCRIPT = """
import torch
from wikikg_scale.distributed.world import join_world
with join_world(torch.device("cpu")) as world:
    print("ranks", world.all_gather_object(world.rank))
"""


def run_with_two_nodes(script, **environment):
    """Run a shell script in which `on NODE COMMAND...` runs a command on node 1 or 2."""
    if not shutil.which("ip") or subprocess.run([TWO_NODES, "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs iproute2 and root, for network namespaces")
    environment |= {"TWO_NODES": TWO_NODES, "PYTHON": sys.executable, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
    command_line = [TWO_NODES, "bash", "-c", f'on() {{ "$TWO_NODES" on "$@"; }}; {script}']
    return subprocess.run(
        command_line, env=os.environ | environment, capture_output=True, text=True, timeout=120, check=False
    )


@pytest.mark.slow
@pytest.mark.parametrize("master_address", ["10.9.0.1", "node1"])
def test_gloo_connects_nodes_whose_hostnames_resolve_to_loopback(master_address):
    process = run_with_two_nodes(
        f'RANK=0 MASTER_ADDR={master_address} on 1 "$PYTHON" -c "$JOIN_SCRIPT" &'
        'RANK=1 MASTER_ADDR=10.9.0.1 on 2 "$PYTHON" -c "$JOIN_SCRIPT" && wait $!',
        JOIN_SCRIPT=JOIN_SCRIPT,
        MASTER_PORT="29400",
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("[0, 1]") == 2


@pytest.mark.slow
@pytest.mark.parametrize("master_address", ["localhost", "node1"])
def test_unreachable_master_address_error_recommends_local_addr(master_address):
    process = run_with_two_nodes(
        'RANK=1 on 2 "$PYTHON" -m wikikg_scale evaluate run',
        MASTER_ADDR=master_address,
        MASTER_PORT="29400",
        TORCHELASTIC_USE_AGENT_STORE="True",
    )
    assert process.returncode == 1
    assert f"on node2 cannot connect to the first node at MASTER_ADDR={master_address}" in process.stderr
    assert "--local-addr" in process.stderr and "Traceback" not in process.stderr


def test_node_script_passes_local_address_and_long_rendezvous_timeouts(tmp_path):
    fake_torchrun = tmp_path / "torchrun"
    fake_torchrun.write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))\n")
    fake_torchrun.chmod(0o755)
    slurm_variables = {"SLURMD_NODENAME": "b", "SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2"}
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", **slurm_variables}
    command_line = ["bash", REPOSITORY / "launch/slurm/node.sh", "a", "a=10.9.0.1,b=10.9.0.2", "--seed=1"]
    launch_config, _, command = config_from_args(
        parse_args(json.loads(subprocess.check_output(command_line, env=environment)))
    )
    assert (launch_config.local_addr, launch_config.rdzv_endpoint) == ("10.9.0.2", "10.9.0.1:20007")
    assert min(int(launch_config.rdzv_configs[key]) for key in ("read_timeout", "join_timeout")) >= 900
    assert int(launch_config.rdzv_configs["keep_alive_max_attempt"]) >= 60
    assert (Path(command[-2]).name, command[-1]) == ("train.py", "--seed=1")


def test_node_script_finds_addresses_that_slurm_hides(tmp_path):
    fake_torchrun = tmp_path / "torchrun"
    fake_torchrun.write_text('#!/bin/sh\necho "$@"\n')
    fake_torchrun.chmod(0o755)
    process = run_with_two_nodes(
        'on 2 bash "$NODE_SCRIPT" a ""',
        NODE_SCRIPT=REPOSITORY / "launch/slurm/node.sh",
        PATH=f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        SLURMD_NODENAME="b",
        SLURM_JOB_ID="7",
        SLURM_JOB_NUM_NODES="2",
        SLURM_LAUNCH_NODE_IPADDR="10.9.0.1",
    )
    assert "--rdzv-endpoint 10.9.0.1:20007 " in process.stdout, process.stderr
    assert "--local-addr 10.9.0.2 " in process.stdout
