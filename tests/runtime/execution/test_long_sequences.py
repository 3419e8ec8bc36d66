import copy
import sys
import tracemalloc

import numpy as np
import pytest

import opstep
from opstep.history.cache import ValueCache
from opstep.runtime.dialects.onnx import dialect
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.sequences import appended, tensors_where
from opstep.runtime.values.tensor import wrap
from tests.programs import parse


def appending(position=""):
    """Each iteration appends the sine of the last item, times the length so far."""
    return parse(f"""g (float[4] x, int64 trips) => (float[?, 4] y) <int64 last = {{-1}}, int64 zero = {{0}}> {{
        [start] first = SequenceConstruct(x)
        [loop] all = Loop(trips, "", first) <body = b (int64 i, bool c, seq(float) so_far)
                => (bool d, seq(float) more) {{
            [keep] d = Identity(c)
            [length] length = SequenceLength(so_far)
            [cast] factor = Cast<to = 1>(length)
            [at] item = SequenceAt(so_far, last)
            [sin] bent = Sin(item)
            [scale] scaled = Mul(bent, factor)
            [insert] longer = SequenceInsert(so_far, scaled{position})
            [pass] more = Identity(longer) }}>
        [join] y = ConcatFromSequence<axis = 0, new_axis = 1>(all) }}""")


def feed(trips):
    return {"x": np.float32([0.1, 0.2, 0.3, 0.4]), "trips": np.array(trips)}


def outputs(model, **options):
    session = opstep.debug(model, feed(6), **options)
    assert session.cont().reason == "done"
    return session.outputs


@pytest.mark.parametrize("position", ["", ", length", ", zero"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backend": "torch:cpu"},
        {"backend": "onnxruntime"},
        {"history_bytes": 0},
        {"precision": "float16"},
        {"precision": "float16", "float32_ops": ["insert"]},
        {"precision": "float16", "float32_ops": ["start", "pass"]},
    ],
    ids=str,
)
def test_the_shortcuts_give_what_the_kernels_do(position, options, monkeypatch):
    quick = outputs(appending(position), **options)["y"]
    monkeypatch.setattr(dialect, "SHORTCUTS", {})
    np.testing.assert_array_equal(quick, outputs(appending(position), **options)["y"], strict=True)


@pytest.mark.parametrize(
    ("op", "complaint"), [("SequenceAt(s, two)", "position 2 .* sequence of 2"), ("SequenceInsert(s, two)", "dtype")]
)
def test_a_mistake_is_told_of_the_whole_sequence(op, complaint):
    model = parse(f"g (float[4] x) => (float[4] y) <int64 two = {{2}}> {{ s = SequenceConstruct(x, x) y = {op} }}")
    with pytest.raises(opstep.Error, match=complaint):
        opstep.run(model, np.ones(4, np.float32))


def watched(program, feed):
    session = opstep.debug(program, feed)
    session.watch("nan")
    session.cont()


@pytest.mark.parametrize("work", [opstep.run, watched, opstep.diagnose])
def test_the_calls_that_a_loop_makes_grow_in_proportion_to_its_length(work):
    program = opstep.load(appending())

    def calls(trips):
        events = []
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            work(program, feed(trips))
        finally:
            sys.setprofile(None)
        return len(events)

    calls(1)
    assert calls(200) < 10.5 * calls(20)


def test_history_counts_the_shared_items_once_and_frees_them_with_the_last_sequence():
    cache, sequence, size = ValueCache(), (), 1 << 16
    for key in range(10):
        sequence = appended(sequence, wrap(np.zeros(size, np.uint8)))
        cache.put(ref := Ref("s", key, sequence), sequence, True)
        assert ref.nbytes == (key + 1) * size
        assert cache.nbytes // size == key + 1
    cache.drop_from(4)
    assert cache.nbytes // size == 4
    cache.shrink_to(cache.nbytes - 1)
    assert (0 in cache, cache.nbytes // size) == (False, 4)
    cache.shrink_to(0)
    assert cache.nbytes == 0


def test_a_shared_item_is_tested_once_and_found_in_every_sequence_that_has_it():
    items, tested = [wrap(np.array(number)) for number in range(5)], []

    def is_odd(tensor):
        tested.append(tensor)
        return tensor.numpy() % 2

    start = appended(tuple(items[:2]), items[2])
    left, right = appended(start, items[3]), appended(start, items[4])
    found = [list(tensors_where(sequence, is_odd)) for sequence in (left, right, start, left)]
    assert found == [[items[1], items[3]], [items[1]], [items[1]], [items[1], items[3]]]
    assert tested == items


def test_a_sequence_that_grew_acts_as_the_tuple_of_its_items_whatever_grows_out_of_it():
    a, b, c, d, e = (wrap(np.array(number)) for number in range(5))
    start = appended(appended((a,), b), c)
    left, right = appended(start, d), appended(start, e)
    uses = [
        *(len, list, tuple, repr, hash, copy.copy, bool),
        lambda s: (s[0], s[-1], s[1:], s[::-1], s[5:], [*reversed(s)]),
        lambda s: (s + (a,), (a,) + s, s + s, s * 2),  # noqa: RUF005
        lambda s: (d in s, s.count(e), s.index(c), s == (a, b, c), s != start, s == ()),
    ]
    for grown, plain in ((start, (a, b, c)), (left, (a, b, c, d)), (right, (a, b, c, e))):
        assert [use(grown) for use in uses] == [use(plain) for use in uses]
        with pytest.raises(IndexError):
            grown[len(plain)]


def test_the_memory_of_all_the_sequences_of_a_loop_grows_in_proportion_to_its_length():
    def memory(trips):
        item, sequences = wrap(np.array(0)), [()]
        tracemalloc.start()
        for _ in range(trips):
            sequences.append(appended(sequences[-1], item))
        used, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return used

    assert memory(10_000) < 12 * memory(1000)
