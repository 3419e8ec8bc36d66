"""Fetching an op gives what that op wrote, even if its variable is written again."""

import numpy as np
import pytest

import opstep
from tests.programs import parse

MODEL = parse("""g (float[2] x) => (float[2] h) {
    [first] h = Neg(x)  [second] h = Add(h, h)  [other] t = Abs(h)  [third] h = Mul(t, x) }""")
X = np.float32([1, 3])
WRITTEN = {"first": [-1, -3], "second": [-2, -6], "third": [2, 18]}


def lists(outputs):
    return {name: value.tolist() for name, value in outputs.items()}


@pytest.mark.parametrize("order", ["program", "fifo"])
@pytest.mark.parametrize("name", WRITTEN)
def test_one_op(name, order):
    program = opstep.load(MODEL)
    for fetch in (name, program.op(name), f"h@{name}"):
        session = opstep.debug(program, X, fetch=fetch, order=order)
        session.cont()
        assert lists(session.outputs) == {"h": WRITTEN[name]}


def test_several_values_of_one_variable_come_back_apart_even_from_a_file(tmp_path):
    expected = {"h": WRITTEN["third"], "h@second": WRITTEN["second"], "t": [2, 6], "h@first": WRITTEN["first"]}
    session = opstep.debug(MODEL, X, fetch=["h", "second", "other", "first", "third"])
    session.cont()
    assert list(lists(session.outputs).items()) == list(expected.items())
    session.save(tmp_path / "session")
    assert lists(opstep.restore(tmp_path / "session").outputs) == expected
    session.program.save(tmp_path / "program")
    assert lists(opstep.run(tmp_path / "program", X)) == expected


def test_a_saved_session_fetches_the_same_value(tmp_path):
    session = opstep.debug(MODEL, X, fetch="second")
    session.cont()
    session.save(tmp_path / "session")
    assert lists(opstep.restore(tmp_path / "session").outputs) == {"h": WRITTEN["second"]}


def test_an_input_that_an_op_overwrites():
    model = parse("g (float[2] x) => (float[2] x) { [flip] x = Neg(x) }")
    with_ports = opstep.debug(model, X).program
    assert lists(opstep.run(with_ports, X, fetch=["feed:x", "flip"])) == {"x@feed:x": [1, 3], "x": [-1, -3]}


def test_an_op_inside_a_block_is_not_mistaken_for_the_variable_of_that_name():
    model = parse("""g (float[2] x, bool c) => (float[2] h) { [choose] h = If(c) <
        then_branch = a () => (float[2] h) { [inner] h = Neg(x) },
        else_branch = b () => (float[2] k) { k = Abs(x) }> }""")
    with pytest.raises(opstep.Error, match='only inside If "choose"'):
        opstep.run(model, [X, True], fetch="inner")
