import signal
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="Windows has no interval timer")
@pytest.mark.parametrize("rounds", [40, pytest.param(1000, marks=pytest.mark.slow)])
def test_everything_still_works_after_interrupts_at_random_moments(rounds, tmp_path):
    command = [sys.executable, "-m", "tests.runtime.interrupting", tmp_path, str(rounds)]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=3 * rounds)
    assert ended.returncode == 0, ended.stderr
    assert sum(int(line.split()[1]) for line in ended.stdout.splitlines()) > rounds // 4
