"""The Slurm script, on hosts made of namespaces. Its `srun` is a stand-in that hands the step to the test.

No node's name resolves. The first node's address comes from a stand-in for `scontrol`, or from `srun`'s variable.
"""

import argparse
import json
import subprocess
import sys

import pytest

from tests.deploy.containers import Process
from tests.deploy.helpers import DEPLOY, PATH, needs
from tests.workers.commands import CORRIDOR, result

pytestmark = [pytest.mark.system, pytest.mark.timeout(400), needs("bash")]

SCRIPT = DEPLOY / "slurm" / "train.sbatch"
SRUN = """
import json, os, pathlib, sys
pathlib.Path("step.new").write_text(json.dumps([sys.argv[1:], dict(os.environ)]))
os.rename("step.new", "step.json")
sys.exit(int(pathlib.Path("status").read_text()))
"""


def name_of(node):
    return f"node-{node.ip.replace('.', '-')}.invalid"


class Job:
    def __init__(self, network, folder, *arguments, scontrol=True):
        self.folder, self.out = folder, folder / "runs" / "slurm-7"
        self._first, *self._others = nodes = [network.host() for _ in range(3)]
        (folder / "srun").write_text(f"#!{sys.executable}{SRUN}")
        (folder / "srun").chmod(0o700)
        self._launcher = {} if scontrol else {"SLURM_LAUNCH_NODE_IPADDR": self._first.ip}
        node = f"NodeName=$3 Arch=x86_64\n   NodeAddr={self._first.ip} NodeHostName=$3"
        (folder / "scontrol").write_text(f'#!/bin/sh\necho "{node}"' if scontrol else "#!/bin/sh\nexit 1")
        (folder / "scontrol").chmod(0o700)
        self._first.run("mkfifo", folder / "status")
        slurm = {"SLURM_JOB_ID": 7, "SLURM_JOB_NUM_NODES": len(nodes), "SLURM_CPUS_PER_TASK": 2}
        self.script = self._start(self._first, {**slurm, "PATH": f"{folder}:{PATH}"}, SCRIPT, *arguments)

    def run_step(self):
        self.script.wait_until((self.folder / "step.json").exists)
        arguments, variables = json.loads((self.folder / "step.json").read_text())
        parser = argparse.ArgumentParser()
        for flag in "--nodes", "--ntasks", "--cpus-per-task", "--exclude", "--export":
            parser.add_argument(flag)
        parser.add_argument("command", nargs=argparse.REMAINDER)
        step = parser.parse_args(arguments)
        assert (int(step.nodes), int(step.ntasks), step.exclude) == (2, 2, name_of(self._first))
        return [self._start(node, variables | self._launcher, *step.command) for node in self._others]

    def end_step(self, status):
        (self.folder / "status").write_text(str(status))

    def _start(self, node, variables, *command):
        settings = (f"{name}={value}" for name, value in (variables | {"SLURMD_NODENAME": name_of(node)}).items())
        return Process(node, self.folder / f"{node.ip}.log", "env", f"--chdir={self.folder}", *settings, *command)


@pytest.mark.parametrize("scontrol", [True, False])
def test_a_job_trains_through_a_relay_on_each_node(network, tmp_path, scontrol):
    job = Job(network, tmp_path, "apex", CORRIDOR, "--seed", 3, scontrol=scontrol)
    job.run_step()
    job.script.succeeds()
    assert (result(job.out)["stopped"], result(job.out)["seed"]) == ("target", 3)
    assert len(list(job.out.glob("relay-*.log"))) == 2
    assert not (job.out / "broker.pid").exists()


def test_a_job_whose_actors_fail_ends_with_them(network, tmp_path):
    job = Job(network, tmp_path, "apex", CORRIDOR)
    job.script.expect("updates")
    assert (job.out / "broker.pid").exists()
    job.end_step(1)
    assert job.script.popen.wait(180) == 143
    assert result(job.out)["stopped"] == "interrupted"
    assert not (job.out / "broker.pid").exists()


@pytest.mark.parametrize(("nodes", "arguments"), [(1, ["apex", CORRIDOR]), (3, ["apex"])])
def test_one_node_or_a_missing_argument_is_refused(nodes, arguments, tmp_path):
    variables = {"PATH": PATH, "SLURM_JOB_NUM_NODES": str(nodes)}
    done = subprocess.run([SCRIPT, *arguments], env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr[:6]) == (2, "usage:")
