"""A two-node Slurm cluster on one machine, from Debian's daemons. `.ci/slurm` runs it in a network namespace."""

import os
import re
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={directory}/munge.socket,cred_expire=10
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool-%n
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd-%n.pid
SlurmctldLogFile={directory}/slurmctld.log
SlurmdLogFile={directory}/slurmd-%n.log
MailProg=/bin/true
MpiDefault=none
PrivateData=nodes
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SelectType=select/cons_tres
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=1
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=1
PartitionName=ordinary Nodes=ALL Default=YES PriorityTier=1 GraceTime=300
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def run_checked(*command, **options):
    process = subprocess.run([str(x) for x in command], capture_output=True, text=True, check=False, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def wait_until(condition, get_failure_message, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, get_failure_message()
        time.sleep(0.1)


@contextmanager
def run_cluster(directory):
    """Run the daemons within the block. $SLURM_CONF must be `directory`/slurm.conf."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run these tests through .ci/slurm."
    Path(os.environ["SLURM_CONF"]).write_text(CONFIG.format(directory=directory))
    (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # cgroup v2 would need a systemd scope
    run_checked("/usr/sbin/mungekey", "--create", "--keyfile", directory / "munge.key")
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munged = ["munged", "--foreground", "--force", *(f"--{key}={directory}/munge.{x}" for key, x in files.items())]
    with ExitStack() as stack, open(directory / "daemons.log", "w") as log:

        def read_log():
            return (directory / "daemons.log").read_text()

        for name, *options in (munged, ["slurmctld", "-D"], ["slurmd", "-D", "-N", "n1"], ["slurmd", "-D", "-N", "n2"]):
            daemon = stack.enter_context(subprocess.Popen([f"/usr/sbin/{name}", *options], stdout=log, stderr=log))
            stack.callback(daemon.terminate)
            wait_until((directory / "munge.socket").exists, read_log, 30)
        wait_until(lambda: run_checked("sinfo", "-h", "-p", "ordinary", "-o", "%D %T") == "2 idle", read_log, 60)
        yield


@dataclass
class Job:
    id: str
    directory: Path  # the submission directory, which receives the output files

    def get_field(self, name):
        return re.search(rf"\b{name}=(\S+)", run_checked("scontrol", "show", "job", self.id))[1]

    @property
    def output(self):
        return "".join(path.read_text() for path in sorted(self.directory.glob("slurm-*.out")))

    def wait_until(self, condition):
        wait_until(lambda: condition() or self.get_field("JobState") == "FAILED", lambda: self.output)
        assert condition(), self.output

    def wait_for_exit(self):
        """Wait for the job to end. Return its final state and its requeue count."""
        self.wait_until(lambda: self.get_field("JobState") in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"))
        return self.get_field("JobState"), int(self.get_field("Restarts"))
