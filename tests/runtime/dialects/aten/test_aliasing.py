"""Views and writes in place, in random programs, against torch."""

import random

import pytest
import torch

import opstep
from tests.runtime.dialects.aten.eager import assert_same_bits, check_replay


def some_slice(rng, x):
    axis = rng.randrange(x.ndim)
    start = rng.randrange(x.shape[axis] + 1)
    return x[(*[slice(None)] * axis, slice(start, rng.choice([None, start + 2]), rng.choice([1, 1, 2])))]


def in_place_view(rng, x):
    return rng.choice([lambda: x.unsqueeze_(0), lambda: x.squeeze_(), lambda: x.transpose_(0, -1)])()


VIEWS = [
    some_slice,
    some_slice,
    in_place_view,
    lambda rng, x: x.select(rng.randrange(x.ndim), -1),
    lambda rng, x: x.permute(rng.sample(range(x.ndim), x.ndim)),
    lambda rng, x: x.reshape(-1),
    lambda rng, x: x.reshape(2, -1),
    lambda rng, x: x.diagonal(rng.choice([0, 1])),
    lambda rng, x: x.expand(2, *x.shape),
    lambda rng, x: x.unfold(0, 2, 2),
    lambda rng, x: rng.choice(x.chunk(2, -1)),
    lambda rng, x: rng.choice(x.unbind()),
    lambda rng, x: x.detach(),
    lambda rng, x: x.data,
    lambda rng, x: x.as_strided((2, 2), (3, 1), 1),
    lambda rng, x: x.view(torch.int16),
    lambda rng, x: torch.view_as_complex(x.unflatten(-1, (-1, 2))).conj().imag,
    lambda rng, x: x * 2,
    lambda rng, x: x.contiguous(),
]

WRITES = [
    lambda rng, x, y: x.add_(rng.randrange(1, 9)),
    lambda rng, x, y: x.mul_(y.sum().sign()),
    lambda rng, x, y: x.fill_(rng.randrange(9)),
    lambda rng, x, y: x.copy_(y.flatten()[0].clone()),
    lambda rng, x, y: x.copy_(x.flip(0)),
    lambda rng, x, y: x.masked_fill_(x > 3, 1),
    lambda rng, x, y: x.__setitem__([0], 5),
    lambda rng, x, y: torch.neg(x.clone(), out=x),
    lambda rng, x, y: torch._foreach_add_([x, y], 1),
]


def script(seed, weight):
    """A function that makes the same choices whenever it is called. It skips whatever torch refuses."""

    def function(x, part):
        rng, pool = random.Random(seed), [x[:], part[:], weight[:], x + 1]
        for _ in range(30):
            first, second = rng.choice(pool), rng.choice(pool)
            try:
                if rng.random() < 0.6:
                    pool.append(rng.choice(VIEWS)(rng, first))
                elif (
                    first.is_floating_point()
                    and second.is_floating_point()
                    and 0 not in first.stride() + second.stride()
                ):
                    rng.choice(WRITES)(rng, first, second)
            except (RuntimeError, IndexError, ValueError):
                pass
        return [*pool, x, part, weight]

    return function


def inputs(offset):
    """The second shares its memory with the first."""
    x = torch.arange(24.0).reshape(4, 6) + offset
    return x, x[1:, ::2]


@pytest.mark.parametrize("seed", range(60))
def test_random_views_and_writes_agree_with_torch(seed):
    def function():
        return script(seed, torch.arange(12.0).reshape(3, 4).t())

    program = check_replay(lambda: (function(), inputs(0)))
    # Other inputs show that nothing was copied from torch's memory where it should have been computed.
    expected = function()(*inputs(-7))
    for got, tensor in zip(opstep.run(program, inputs(-7)).values(), expected, strict=True):
        assert_same_bits(got, tensor)


def test_a_write_to_one_column_adds_no_op_for_another():
    def function(x):
        left, right = (x * 2).unbind(1)
        left.add_(1)
        return right.neg()

    assert [op.type for op in opstep.record(function, torch.ones(3, 2)).ops] == [
        "mul.Tensor",
        "unbind.int",
        "add_.Tensor",
        "neg",
    ]


def test_an_edit_reaches_the_base_of_a_view():
    def function(x):
        y = x * 2
        y[:, 1].add_(1)
        return y.t().reshape(-1)

    session = opstep.debug(opstep.record(function, torch.ones(2, 2)))
    session.run_to("add")
    session.set("select", [10, 20])
    session.cont()
    assert session.outputs["output"].tolist() == [2, 2, 11, 21]


def test_a_view_still_works_when_an_edit_has_changed_the_strides():
    session = opstep.debug(opstep.record(lambda x: x.t().t().view(-1), torch.ones(2, 3)))
    session.run_to("t_1")
    session.set("t", [[0, 3], [1, 4], [2, 5]])
    session.cont()
    assert session.outputs["output"].tolist() == [0, 1, 2, 3, 4, 5]


def test_a_batch_that_is_a_view_of_a_data_set_is_copied_alone():
    data = torch.arange(4000.0).reshape(1000, 4)
    program = opstep.record(lambda x: x + 1, data[10:12])
    assert not program.block.weights and opstep.run(program)["output"][0, 0] == 41
