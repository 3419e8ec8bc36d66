"""What a recording says about the call: names, modules, lines, guards and errors."""

import dataclasses
import gc
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import opstep
from opstep.runtime.ops.validation import check_program
from tests.runtime.dialects.aten.eager import assert_same_bits


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("shift", torch.ones(4))

    def forward(self, x):
        hidden = self.linear(x)
        return torch.tanh(hidden + self.shift)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def last(self, x):
        return self.layers[1](x)


X = torch.linspace(-1, 1, 8).reshape(2, 4)


def names(variables):
    return [variable.name for variable in variables]


def of_type(program, op_type):
    return [op for op in program.ops if op.type == op_type]


def test_ops_have_their_module_and_line_and_weights_their_names():
    model = Stack()
    program = opstep.record(model, X)
    assert check_program(program) == []
    assert (program.name, names(program.feeds), names(program.fetches)) == ("Stack", ["x"], ["output"])
    assert program.block.weights.keys() == model.state_dict().keys()
    product = of_type(program, "addmm")[1]
    assert product.module == ("layers.1", "linear")
    assert (product.source.file, product.source.code) == (__file__, "hidden = self.linear(x)")
    assert product.slots.inputs == ("self", "mat1", "mat2")


def test_a_model_is_found_however_the_function_reaches_it():
    model = Stack()
    trainer = dataclasses.make_dataclass("Trainer", ["model"])(model)
    for function in [model.last, lambda x: model.layers[1](x), lambda x: trainer.model.layers[1](x)]:
        program = opstep.record(function, X)
        assert "layers.1.linear.weight" in program.block.weights
        assert program.ops[-1].module == ("layers.1",)


def test_two_models_with_the_same_names_are_told_apart_by_their_variables():
    teacher, student, loss = Block().requires_grad_(False), Block(), nn.MSELoss()
    program = opstep.record(lambda x: loss(student(x), teacher(x)).backward(), X)
    assert names(program.fetches) == ["student.linear.weight@GRAD", "student.linear.bias@GRAD"]
    assert [op.module for op in of_type(program, "addmm")] == [("student", "linear"), ("teacher", "linear")]


def test_loose_tensors_and_an_optimizers_state_have_names():
    scale, model = torch.ones(4, requires_grad=True), Block()
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        (model(x) * scale).sum().backward()
        optimizer.step()

    step(X)
    program = opstep.record(step, X)
    assert {"scale", "linear.weight.grad", "linear.weight.exp_avg"} <= program.block.weights.keys()
    assert_same_bits(opstep.run(program)["scale@GRAD"], scale.grad)


def test_arguments_and_results_are_named_after_their_places():
    def function(batch, *more, scale):
        total = batch["ids"] + more[0] * scale
        return {"total": total, "again": total, "pair": (batch["ids"], None, 3), "number": total.sum().item()}

    program = opstep.record(function, {"ids": X}, X + 1, scale=torch.tensor(2.0))
    assert names(program.feeds) == ["batch.ids", "input_1", "scale"]
    outputs = opstep.run(program)
    assert list(outputs) == ["total", "again", "pair.0", "number"]
    assert_same_bits(outputs["again"], X + (X + 1) * 2)


@pytest.mark.parametrize("ending", ["clip", "none", "zeros"])
def test_a_gradient_is_fetched_as_it_was_left_unless_it_was_cleared(ending):
    weight = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)

    def step():
        (weight * 5).sum().backward()
        if ending == "clip":
            nn.utils.clip_grad_value_([weight], 2)
        else:
            optimizer.zero_grad(set_to_none=ending == "none")

    assert opstep.run(opstep.record(step))["weight@GRAD"].tolist() == [2 if ending == "clip" else 5] * 3


def test_gradients_of_inputs_and_from_autograd_grad_are_fetched():
    def function(x):
        torch.autograd.grad((x.requires_grad_() ** 2).sum(), x)

    assert_same_bits(opstep.run(opstep.record(function, X.clone()))["x@GRAD"], 2 * X)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_backward_op_points_to_its_forward_op(checkpointed):
    model = Stack()

    def step(x):
        y = checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)
        y = y * 2
        y[0].exp_()
        y.sin().sum().backward()

    program = opstep.record(step, X)
    forwards = of_type(program, "tanh")[:2]
    for backward, forward in zip(of_type(program, "tanh_backward"), forwards[::-1], strict=True):
        assert (backward.forward, backward.source) == (forward.name, forward.source)
        assert backward.module == ("backward", *forward.module)
    assert {program.op(op.forward).type for op in of_type(program, "mm")} == {"addmm"}
    assert program.op(of_type(program, "cos")[0].forward).type == "sin"
    assert program.op(of_type(program, "new_empty_strided")[0].forward).type == "exp_"
    assert [op.forward for op in of_type(program, "tanh")] == [None] * (4 if checkpointed else 2)


def test_a_custom_backward_shows_its_own_line():
    class Halved(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.floor()

        @staticmethod
        def backward(ctx, gradient):
            return gradient / 2

    (op,) = of_type(opstep.record(lambda x: Halved.apply(x).sum().backward(), X.clone().requires_grad_()), "div.Tensor")
    assert (op.forward, op.source.code) == ("floor", "return gradient / 2")


GRU = nn.GRU(1, 1)


def packed(length):
    """Two sequences: one of two rows, and one of this length."""
    return pack_padded_sequence(torch.ones(2, 2, 1), torch.stack([torch.tensor(2), length]))


READS = {
    "if": lambda x: x * 2 if x.sum() > 0 else x * 3,
    "item": lambda x: x * x.max().item(),
    "tolist": lambda x: x * x.tolist()[1],
    "numpy": lambda x: x * float(x.numpy().max()),
    "asarray": lambda x: x * float(np.asarray(x).max()),
    "equal": lambda x: x * (2 if torch.equal(x, x.abs()) else 3),
    "a size from a mask": lambda x: x * len(x[x > 0]),
    "a list of tensors": lambda x: x * torch.tensor([[x[0]], [x[1]]]),
    "a list as a keyword": lambda x: x * x.new_tensor(data=(x[0], x[1])),
    "a list for FloatTensor": lambda x: x * torch.FloatTensor([x[0], x[1]]),
    "a list for LongTensor": lambda x: x * torch.LongTensor([x.argmax()]),
    "a list in an index": lambda x: x[None][:, [x.argmax()]],
    "a long list as an index": lambda x: x[[x.argmax()] + [0] * 31],
    "where to split": lambda x: x.tensor_split(x.argmax()[None])[0].sum(),
    "which axes": lambda x: torch.tensordot(x.expand(2, 2), x.expand(2, 2), x.argmax().expand(2, 1)),
    "apply_": lambda x: x.clone().apply_(abs) * 2,
    "lengths for an RNN": lambda x: GRU(packed(x.argmin() + 1))[1],
    "lengths to pad": lambda x: pad_packed_sequence(packed(x.argmin() + 1))[0],
}


@pytest.mark.parametrize("read", READS)
def test_a_guard_stops_a_run_that_python_would_not_have_made(read):
    function, x, other = READS[read], torch.tensor([1.0, 2]), torch.tensor([1.0, -5])
    program = opstep.record(function, x)
    assert_same_bits(opstep.run(program)["output"], function(x))
    with pytest.raises(opstep.Error, match="Python would have taken another path"):
        opstep.run(program, other, fetch="output")

    session = opstep.debug(program)
    session.set("x", other)
    stop = session.cont()
    assert stop.reason == "error" and stop.op.source.code.startswith(f'"{read}"')
    session.set_op(stop.op, {"check": False})
    assert session.cont().reason == "done"


def test_tensors_that_an_op_takes_as_indices_need_no_guard():
    program = opstep.record(lambda x, rows: x[rows, [0, 1]] + torch.as_tensor(rows), X, torch.tensor([0, 1]))
    assert not of_type(program, "guard")


def test_a_tensor_without_data_gets_no_note():
    assert not opstep.record(lambda x: x.neg().reshape(x.to("meta").t().shape), X).notes


def test_a_feed_that_keeps_to_the_path_passes_its_guards():
    program = opstep.record(READS["if"], torch.tensor([1.0, 2]))
    assert opstep.run(program, [4, -1])["output"].tolist() == [8, -2]


def test_a_write_through_numpy_is_replayed_with_a_note():
    def function(x):
        y = x * 2
        y.numpy()[0] = 9
        return y + 1

    program = opstep.record(function, torch.ones(2))
    assert opstep.run(program)["output"].tolist() == [10, 3]
    assert "changed through NumPy" in program.notes[0]


def test_a_write_to_the_array_behind_a_tensor_is_replayed():
    def function(x):
        array = np.zeros(2, np.float32)
        shared = torch.from_numpy(array)
        first = x + shared
        array[0] = 9
        return first + shared

    assert opstep.run(opstep.record(function, torch.ones(2)))["output"].tolist() == [10, 1]


def test_a_call_without_results_gets_a_note():
    assert "no outputs to check" in opstep.record(lambda x: torch.distributions.Normal(x.exp(), 1), X).notes[0]


def test_a_weight_that_is_replaced_has_a_new_value():
    class Replacing(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean, self.scale = nn.Buffer(torch.ones(2)), nn.Parameter(torch.ones(2))

        def forward(self, x):
            self.mean = self.mean + x
            self.scale.data = self.scale.data * x

    program = opstep.record(Replacing(), torch.tensor([3.0, 4]))
    new = opstep.run(program, fetch=["mean@NEW", "scale@NEW"])
    assert [array.tolist() for array in new.values()] == [[4, 5], [3, 4]] and not program.notes


def test_memory_that_a_foreign_kernel_filled_is_replayed_with_a_note():
    import ctypes

    def function(x):
        filled = torch.empty(2, dtype=torch.uint8)
        ctypes.memset(filled.data_ptr(), 7, 2)
        return x + filled

    program = opstep.record(function, torch.ones(2))
    assert opstep.run(program)["output"].tolist() == [8, 8]
    assert "memory that no op has filled" in program.notes[0]


def test_an_op_on_a_sparse_tensor_is_left_out_with_a_note():
    sparse = torch.eye(2).to_sparse()
    program = opstep.record(lambda x: torch.sparse.mm(sparse, x).neg(), X)
    assert_same_bits(opstep.run(program)["output"], -X)
    assert any("_sparse_addmm" in note and "constants" in note for note in program.notes)


@pytest.mark.parametrize(
    ("function", "op_type"),
    [
        (lambda x: x.neg() @ x, "mm"),
        (lambda x: x.t().reshape(3, 3), "reshape"),
        (lambda x: x.neg().t().view(-1), "view"),
        (lambda x: nn.functional.layer_norm(x.neg(), [5]), "native_layer_norm"),
        (lambda x: x.neg().flatten(5), "flatten.using_ints"),
    ],
)
def test_a_call_that_raises_in_an_op_ends_with_that_op(function, op_type):
    with pytest.warns(UserWarning, match="The recording ends with the op that raised"):
        program = opstep.record(function, X)
    assert program.ops[-1].type == op_type and "lambda x" in program.ops[-1].source.code
    stop = opstep.debug(program).cont()
    assert (stop.reason, stop.op.name) == ("error", program.ops[-1].name)


def test_an_error_that_the_function_catches_leaves_no_op():
    def function(x):
        try:
            return x @ x
        except RuntimeError:
            return x.neg()

    assert [op.type for op in opstep.record(function, X).ops] == ["neg"]


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_any_other_error_comes_through_and_leaves_torch_as_it_was(error):
    class Failing(nn.MultiheadAttention):
        def forward(self, x):
            raise error

    with pytest.raises(error):
        opstep.record(Failing(4, 1).eval(), X)
    assert not torch._C._len_torch_dispatch_stack() and not torch._C._len_torch_function_stack()
    assert not torch.nn.modules.module._global_forward_hooks and not torch._C._is_torch_function_all_disabled()


def test_a_refusal_by_autograd_comes_through_and_changes_nothing():
    weight = torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        opstep.record(lambda: weight.add_(1))
    assert weight.tolist() == [1, 1]


def test_modules_that_other_threads_call_are_not_recorded():
    model, other = Block(), Stack()

    def function(x):
        thread = threading.Thread(target=other, args=[x])
        thread.start()
        thread.join()
        return model(x)

    assert opstep.record(function, X).block.weights.keys() == model.state_dict().keys()


def test_nothing_is_left_for_the_cycle_collector_to_free():
    def function(x):
        model = Stack()
        made.append(weakref.ref(model))
        result = model(x)
        made.append(weakref.ref(result))
        return result

    made = []
    gc.disable()
    try:
        program = opstep.record(function, X)
        made += map(weakref.ref, program.block.weights.values())
        del program
        assert len(made) > 2 and all(reference() is None for reference in made)
    finally:
        gc.enable()


def test_a_compiled_module_is_recorded_op_by_op():
    model = Block()
    program = opstep.record(torch.compile(model), X)
    assert [op.type for op in program.ops] == ["t", "addmm", "add.Tensor", "tanh"]


def test_what_is_no_torch_function_is_refused():
    with pytest.raises(opstep.Error, match="record\\(model, x\\), not a Tensor"):
        opstep.record(X)
    with pytest.raises(opstep.Error, match="ran no torch op"):
        opstep.record(len, [1])


def test_a_model_of_another_format_does_not_import_torch():
    code = "import sys, opstep; opstep.record; opstep.run(*opstep.examples.newton()); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
