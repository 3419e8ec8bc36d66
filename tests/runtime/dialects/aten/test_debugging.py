"""The debugger's commands and panels on a recording."""

import numpy as np
import pytest
import torch
from torch import nn

import opstep
from opstep import widgets
from tests.runtime.dialects.aten.eager import assert_same_bits
from tests.widgets.user import User


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(40, 40)

    def forward(self, x):
        hidden = nn.functional.dropout(self.linear(x))
        hidden[0].mul_(2)
        squashed = hidden.tanh() + 1
        return squashed.sum()


@pytest.fixture
def program():
    torch.manual_seed(0)
    model = Model()
    return opstep.record(lambda x: model(x).backward(), torch.randn(30, 40))


@pytest.mark.parametrize("options", [{}, {"history_bytes": 0}, {"order": "fifo"}])
def test_going_back_and_forth_gives_the_same_values(program, options):
    expected = opstep.run(program)
    session = opstep.debug(program, **options)
    session.cont()
    mask = np.array(session.scope["bernoulli"])
    session.seek_writer("bernoulli")
    assert_same_bits(session.scope["bernoulli"].numpy(), mask)
    session.seek(0)
    session.cont()
    for name, got in session.outputs.items():
        assert_same_bits(got, expected[name], name)
    assert not session.notes


def test_a_breakpoint_on_a_line_stops_at_its_forward_and_backward_ops(program):
    session = opstep.debug(program)
    line = program.op("tanh").source.line
    session.break_at(source=f"aten/test_debugging.py:{line}")
    assert [session.cont().op.type for _ in range(4)] == ["write_view", "tanh", "add.Tensor", "tanh_backward"]
    assert session.cont().reason == "done"
    assert str(session.break_at(source=f":{line}", type="add*")).endswith(f'source ":{line}"')


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("test_debugging.py", 'as in "model.py:42"'),
        (42, 'as in "model.py:42"'),
        ("debugging.py:20", 'No op comes from "debugging.py". The ops come from "test_debugging.py"'),
        ("test_debugging.py:1", f"The nearest line that has one is {Model.forward.__code__.co_firstlineno + 1}"),
    ],
)
def test_a_line_without_ops_is_refused(program, source, message):
    with pytest.raises(opstep.Error, match=message):
        opstep.debug(program).break_at(source=source)


def test_a_watch_stops_where_a_gradient_turns_infinite():
    weight = torch.zeros(2, requires_grad=True)
    session = opstep.debug(opstep.record(lambda: weight.sqrt().sum().backward()))
    session.watch("inf")
    op = session.cont().op
    assert (op.type, op.forward) == ("div.Tensor", "sqrt")


def test_attributes_can_be_edited_and_an_op_replaced():
    session = opstep.debug(opstep.record(lambda x: (x + x).softmax(0).neg(), torch.tensor([[0.0, 0], [1, 1]])))
    session.set_op("add", {"alpha": -1})
    with pytest.raises(opstep.Error, match=r'no attribute "dims"\. Did you mean "dim"'):
        session.set_op("softmax", {"dims": 1})
    session.set_op("neg", function=lambda x: x * 4)
    session.cont()
    assert session.outputs["output"].tolist() == [[2, 2], [2, 2]]


def test_another_precision_holds_for_every_op(program):
    session = opstep.debug(program, precision="float64")
    session.cont()
    got, expected = session.outputs["linear.weight@GRAD"], opstep.run(program)["linear.weight@GRAD"]
    assert got.dtype == np.float64 and not np.array_equal(got, expected)
    np.testing.assert_allclose(got, expected, atol=1e-4)


def shown_source(session, op):
    session.run_to(op)
    session.step()
    return User(widgets.Debugger(session)).see("op")["source"]


def test_the_inspector_shows_the_lines_around_a_backward_ops_forward_line(program):
    source = shown_source(opstep.debug(program), "tanh_backward")
    assert dict(source["lines"])[source["line"]] == "squashed = hidden.tanh() + 1"
    assert dict(source["lines"])[source["line"] - 1] == "hidden[0].mul_(2)"


def test_the_inspector_says_that_torch_ran_the_op(program):
    session = opstep.debug(program)
    session.run_to("tanh")
    assert User(widgets.Debugger(session)).see("op")["ran"].endswith("on torch:cpu")


def test_the_inspector_shows_only_the_recorded_line_of_a_file_that_has_changed(tmp_path, monkeypatch):
    import importlib
    import linecache

    (tmp_path / "changing.py").write_text("def function(x):\n    return x.neg()\n")
    monkeypatch.syspath_prepend(tmp_path)
    program = opstep.record(importlib.import_module("changing").function, torch.ones(1))
    (tmp_path / "changing.py").write_text("import torch\n\ndef function(x):\n    return x\n")
    linecache.checkcache()
    assert shown_source(opstep.debug(program), "neg")["lines"] == [[2, "return x.neg()"]]


def test_a_harmless_infinity_is_noted_once_for_each_line():
    def attend(x):
        for _ in range(3):
            x = x.masked_fill(torch.tensor([False, True]), -torch.inf).softmax(0)
        return x.masked_fill(torch.tensor([True, False]), -torch.inf).softmax(0)

    repeated, single = opstep.diagnose(opstep.record(attend, torch.ones(2))).findings
    assert repeated.kind == single.kind == "harmless"
    assert "2 more ops" in repeated.message and "more op" not in single.message


def test_a_nan_that_an_earlier_step_left_in_a_gradient_is_not_put_down_to_a_file():
    layer = nn.Linear(2, 1)
    layer.weight.grad = torch.full((1, 2), torch.nan)
    finding = opstep.diagnose(opstep.record(lambda x: layer(x).sum().backward(), torch.ones(2))).findings[0]
    assert "weight.grad" in finding.message and finding.advice.startswith("It was so before this call.")
