"""Continue does not keep large elementwise results, and they come back the same when they are asked for."""

import numpy as np

import opstep
from opstep.runtime.backends.host import NumpyBackend
from opstep.session import stepper_of
from tests.programs import chain, picture

X = np.linspace(-3, 3, 1 << 14, dtype=np.float32)


def test_less_is_kept_and_every_value_is_the_same():
    spared, stepped = (opstep.debug(chain(40, "Sin"), X) for _ in range(2))
    spared.cont()
    stepped.seek(99)
    assert stepper_of(spared).history.nbytes < stepper_of(stepped).history.nbytes / 5
    assert picture(spared) == picture(stepped)


def test_looking_at_one_value_repeats_only_a_short_chain(monkeypatch):
    session = opstep.debug(chain(200, "Sin"), X)
    session.cont()
    repeated, run = [], NumpyBackend.run
    monkeypatch.setattr(NumpyBackend, "run", lambda self, op, *rest: repeated.append(op) or run(self, op, *rest))
    assert session.scope["v190"].shape == X.shape
    assert 0 < len(repeated) < 32


def test_an_analysis_sees_a_nan_in_a_result_that_was_not_kept():
    session = opstep.debug(chain(5, "Log"), np.abs(X) + 2)
    session.cont()
    assert opstep.diagnose(session).culprit.name == "op2"
