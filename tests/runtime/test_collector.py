import gc
import weakref

import numpy as np
import pytest

import opstep
from tests.programs import chain

FEED = {"v0": np.ones(4, np.float32)}


def test_a_dropped_session_frees_its_tensors_without_the_collector():
    session = opstep.debug(chain(5), FEED)
    watch = session.watch("nan")
    session.break_at("op3")
    session.cont()
    tensor = weakref.ref(session.scope["v2"])
    gc.disable()
    try:
        assert tensor() is not None
        del session
        assert tensor() is None
    finally:
        gc.enable()
    watch.remove()


@pytest.mark.parametrize("enabled", [True, False])
def test_loading_and_running_leave_the_collector_as_they_found_it(enabled):
    before = gc.get_threshold(), gc.get_freeze_count()
    (gc.enable if enabled else gc.disable)()
    try:
        session = opstep.debug(chain(30_000), FEED)
        session.cont()
        with pytest.raises(opstep.Error):
            opstep.run(chain(2), {"v0": "text"})
        assert (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()) == (enabled, *before)
    finally:
        gc.enable()


def test_a_predicates_garbage_is_collected_during_a_run():
    class Cycle:
        pass

    alive, most = weakref.WeakSet(), 0

    def litter(x):
        nonlocal most
        cycle = Cycle()
        cycle.itself = cycle
        alive.add(cycle)
        most = max(most, len(alive))

    session = opstep.debug(chain(5000), FEED)
    session.watch(litter)
    assert session.cont().reason == "done"
    assert 0 < most < 1000
