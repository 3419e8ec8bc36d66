"""A session gives its memory back."""

import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import opstep
from opstep.inspection.results import results_of
from tests.programs import counter, diamond


def test_closing_frees_the_values_and_the_results_and_refuses_what_follows(tmp_path):
    session = opstep.debug(*opstep.examples.shapes())
    session.cont()
    opstep.diagnose(session)
    value = weakref.ref(session.scope["edges"])
    assert value() is not None and results_of(session)
    session.close()
    session.close()
    assert value() is None and not results_of(session)
    for call in (session.step, session.fork, lambda: session.outputs, lambda: session.save(tmp_path / "saved")):
        with pytest.raises(opstep.Error, match="is closed"):
            call()


def test_closing_ends_a_run_on_another_thread():
    session, started, stops = opstep.debug(*counter(10**9)), threading.Event(), []
    session.break_at("keep", when=lambda *inputs: started.set())
    thread = threading.Thread(target=lambda: stops.append(session.cont()), daemon=True)
    thread.start()
    assert started.wait(60)
    session.close()
    thread.join(60)
    assert [stop.reason for stop in stops] == ["paused"] and session.position == 0


def test_a_fork_outlives_the_session_that_it_came_from():
    session = opstep.debug(*diamond())
    session.seek(2)
    fork = session.fork()
    session.close()
    fork.cont()
    np.testing.assert_equal(fork.outputs, opstep.run(*diamond()))


def test_the_pool_is_released_with_the_last_session():
    """In a process of its own, since other tests leave sessions behind."""
    script = """
import opstep
from opstep.runtime.primitives.buffers import POOL
first, second = (opstep.debug(*opstep.examples.shapes()) for _ in range(2))
first.cont()
first.close()
print(POOL.nbytes > 0)
del second
print(POOL.nbytes)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["True", "0"]
