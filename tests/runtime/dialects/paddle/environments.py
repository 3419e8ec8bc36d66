"""Paddle, the oracle, installed in environments of its own in the cache."""

import os
import subprocess
import sys
from pathlib import Path

from tests.real_models import cached

VERSIONS = {"legacy": "2.6.2", "pir": "3.3.1"}


def environment(name, *requirements):
    """The interpreter of a virtual environment with these packages."""

    def create(folder):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin" / "python", "-m", "pip", "install", "-q", *requirements], check=True)

    return cached(name, create) / "bin" / "python"


def with_paddle(spelling, *arguments):
    python = environment(f"paddle-{VERSIONS[spelling]}", f"paddlepaddle=={VERSIONS[spelling]}", "setuptools")
    command = [python, Path(__file__).with_name("with_paddle.py"), *arguments]
    quiet = os.environ | {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONHASHSEED": "0"}
    done = subprocess.run(command, capture_output=True, text=True, env=quiet)
    if done.returncode:
        raise RuntimeError(f"Paddle {VERSIONS[spelling]} failed at {arguments}:\n{done.stderr[-3000:]}")
