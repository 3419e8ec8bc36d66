import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import opstep
from tests.programs import counter, diamond, picture


def wait_until_past(session, position):
    deadline = time.monotonic() + 60
    while session.position <= position and time.monotonic() < deadline:
        time.sleep(0.001)


def assert_sound(session):
    fresh = opstep.debug(*counter())
    fresh.seek(session.position)
    assert picture(session) == picture(fresh)


def test_pause_from_another_thread():
    session = opstep.debug(*counter())
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(session.cont)
        wait_until_past(session, 100)
        session.pause()
        assert run.result(60).reason == "paused"
    assert_sound(session)
    assert session.step().reason == "step"


@pytest.mark.parametrize("attempt", range(5))
def test_an_interrupt_pauses_cleanly(attempt):
    session, handler = opstep.debug(*counter()), signal.getsignal(signal.SIGINT)
    thread = threading.Thread(target=lambda: (wait_until_past(session, 100), os.kill(os.getpid(), signal.SIGINT)))
    thread.start()
    assert session.cont().reason == "paused"
    thread.join()
    assert signal.getsignal(signal.SIGINT) is handler
    assert_sound(session)


def test_an_interrupt_gets_out_of_an_op_that_never_ends():
    def hang(x):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(60)
        return x

    session = opstep.debug(*diamond())
    session.set_op("deep", function=hang)
    stop = session.cont()
    assert (stop.reason, stop.op.name) == ("paused", "deep")


def test_a_command_ends_a_running_continue_but_a_breakpoint_joins_it():
    session = opstep.debug(*counter())
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(session.cont)
        wait_until_past(session, 100)
        session.seek(10)
        assert run.result(60).reason == "paused" and session.position == 10
        run = pool.submit(session.cont)
        wait_until_past(session, 100)
        with pytest.raises(opstep.Error):
            session.step("nothing")
        assert run.result(60).reason == session.stop.reason == "paused"
        run = pool.submit(session.cont)
        session.break_at("add")
        assert run.result(60).reason == "breakpoint"


def test_commands_from_many_threads_leave_the_session_sound():
    session = opstep.debug(*counter(300), history_bytes=100_000)

    def meddle(seed):
        rng = random.Random(seed)
        for _ in range(60):
            rng.choice(
                [
                    session.step,
                    session.back,
                    session.cont,
                    session.pause,
                    session.restart,
                    session.fork,
                    lambda: session.seek(rng.randrange(900)),
                    lambda: session.set("one", 1),
                    lambda: session.scope["one"],
                    lambda: session.ready,
                ]
            )()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(meddle, range(4)))
    session.cont()
    assert session.outputs["y"].tolist() == [300, 300.5]
    session.seek(450)
    assert session.scope["value"][0] == session.scope["i"][()]
