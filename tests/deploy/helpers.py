"""The deployment files, and the tools that check them."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
PATH = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
"""With this environment's `tensorbroker` and `python` first."""


def needs(*programs):
    absent = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(absent), reason=f"needs {', '.join(absent)}")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def read(name):
    return (DEPLOY / name).read_text("utf-8")


def documents(name):
    return list(yaml.safe_load_all(read(name)))


def instruction(stage, name):
    """The JSON argument of an instruction in a stage of the Dockerfile, or in one that it builds on."""
    text = read("Dockerfile").replace("\\\n", " ")
    base, body = re.search(rf"^FROM (\S+) AS {stage}\n(.*?)(?=^FROM|\Z)", text, re.MULTILINE | re.DOTALL).groups()
    found = re.search(rf"^{name} [^[\n]*(\[.*\])$", body, re.MULTILINE)
    return json.loads(found[1]) if found else instruction(base, name)


def command_line(stage, entrypoint=None, arguments=None):
    """What a container of that image runs. Docker and Kubernetes agree on this."""
    if entrypoint:
        return [*entrypoint, *(arguments or [])]
    return [*instruction(stage, "ENTRYPOINT"), *(arguments or instruction(stage, "CMD"))]
