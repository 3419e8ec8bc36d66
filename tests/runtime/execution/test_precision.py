"""`precision=` and `float32_ops=`."""

import ml_dtypes
import numpy as np
import pytest
import torch

import opstep
from tests.backends import BACKENDS
from tests.programs import nested, parse
from tests.real_models import model_feed, model_path

EVERY_BACKEND = [*BACKENDS, "onnxruntime"]


def outputs(*arguments, **options):
    session = opstep.debug(*arguments, **options)
    assert session.cont().reason == "done", session.stop
    return session.outputs


def norm():
    model = parse("""
        norm (float[3] x) => (float[3] y) {
            [square] squares = Mul(x, x)
            [mean] mean = ReduceMean(squares)
            [root] root = Sqrt(mean)
            [divide] y = Div(x, root)
        }""")
    return model, {"x": np.float32([300, -400, 500])}


@pytest.mark.parametrize("backend", EVERY_BACKEND, ids=str)
@pytest.mark.parametrize("precision", ["float16", "bfloat16", "float64"])
def test_each_op_rounds_as_torch_does(backend, precision):
    model = parse("g (float[64] x, float[64] w) => (float[64] y) { a = Mul(x, w)  b = Add(a, x)  y = Div(b, w) }")
    feed = dict(zip("xw", np.random.default_rng(0).normal(size=(2, 64)).astype(np.float32), strict=True))
    x, w = (torch.from_numpy(array).to(getattr(torch, precision)) for array in feed.values())
    y = outputs(model, feed, precision=precision, backend=backend)["y"]
    assert y.dtype == precision
    np.testing.assert_array_equal(y.astype(np.float64), ((x * w + x) / w).double())


@pytest.mark.parametrize("backend", EVERY_BACKEND, ids=str)
def test_computed_values_overflow_unless_their_ops_are_kept(backend):
    def run(*kept):
        return outputs(*norm(), precision="float16", float32_ops=kept, backend=backend)["y"]

    assert not run().any()
    assert not run("square", "mean").any()
    np.testing.assert_allclose(run("square", "mean", "root"), opstep.run(*norm())["y"], rtol=1e-3)


def test_it_holds_across_a_switch_of_backend_a_fork_and_a_restart():
    session = opstep.debug(*norm(), precision="float16", float32_ops=["square"])
    session.step()
    session.backend = "torch:cpu"
    fork = session.fork()
    session.restart({"x": np.float32([1, 2, 3])})
    for one in (session, fork):
        one.cont()
        dtypes = [one.scope[name].dtype for name in ("x", "squares", "mean")]
        assert dtypes == ["float16", "float32", "float16"]


@pytest.mark.parametrize("history_bytes", [0, 1 << 30])
def test_it_holds_inside_blocks_and_functions(history_bytes):
    session = opstep.debug(*nested(), precision="float16", float32_ops=["call"], history_bytes=history_bytes)
    session.cont()
    for name, dtype in [("step", "float16"), ("lifted", "float16"), ("out", "float16"), ("bent", "float32")]:
        assert set(session.writes(name, lambda x: x.dtype.name).values()) == {dtype}
    np.testing.assert_allclose(session.outputs["trail"], opstep.run(*nested())["trail"], atol=0.02)


def test_a_loop_may_gather_a_constant_and_then_computed_values():
    model = parse("""
        g (float x) => (float y, float[n] all) <int64 n = {3}, bool yes = {1}, float one = {1}> {
            y, all = Loop<body = b (int64 i, bool go, float v) => (bool go, float next, float v) {
                next = Add(v, x)
            }>(n, yes, one)
        }""")
    np.testing.assert_array_equal(outputs(model, {"x": 2.0}, precision="float16")["all"], [1, 3, 5])


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_stored_constants_are_clamped_with_a_note(precision):
    model = parse("""
        g (float x) => (float[6] y, float[1] filled, float[6] passed)
        <float[6] c = {-3.4e38, 3.4e38, 0, 0, 0, -inf}, int64[1] one = {1}> {
            y = Mul(x, c)
            filled = ConstantOfShape<value = float[1] {-3.4e38}>(one)
            passed = local.Times(x, c)
        }
        <domain: "local", opset_import: ["": 21]>
        Times (a, b) => (c) { c = Mul(a, b) }""")
    model.graph.initializer[0].float_data[2:4] = [1e-44, -1e-44]  # Older parsers refuse a subnormal number.
    session, limits = opstep.debug(model, {"x": 1.0}, precision=precision), ml_dtypes.finfo(precision)
    large, small = (note for note in session.notes if "clamped" in note)
    assert '"c"' in large and '"filled"' in large and '"c"' in small
    session.cont()
    expected = np.array([-limits.max, limits.max, limits.smallest_subnormal, -limits.smallest_subnormal, 0, -np.inf])
    for name, values in [("y", expected), ("passed", expected), ("filled", expected[:1])]:
        np.testing.assert_array_equal(session.outputs[name].astype(np.float64), values.astype(np.float64))


def test_feeds_and_casts_follow_it():
    model = parse("g (float x, int64 n) => (float x, float y) { y = Cast<to = 1>(n) }")
    feed = {"x": 1e5, "n": 2**24 + 1}
    assert list(outputs(model, feed, precision="float16").values()) == [np.inf, np.inf]
    assert outputs(model, feed, precision="float64")["y"].item() == 2**24 + 1


def test_scales_stay_float32():
    model = parse('g (float[3000] x) => (float[n] y) <float[1] s = {0.3334}> { y = Resize(x, "", s) }')
    assert outputs(model, {"x": np.zeros(3000, np.float32)}, precision="bfloat16")["y"].shape == (1000,)


def test_an_op_that_the_standard_defines_by_others():
    model = parse("g (float[2,3,2,2] x) => (float[2,3,2,2] y) { [mvn] y = MeanVarianceNormalization(x) }")
    feed = {"x": np.random.default_rng(0).normal(0, 500, (2, 3, 2, 2)).astype(np.float32)}
    assert not outputs(model, feed, precision="float16")["y"].any()
    kept = outputs(model, feed, precision="float16", float32_ops=["mvn"])["y"]
    np.testing.assert_allclose(kept, opstep.run(model, feed)["y"], atol=2e-3)


def test_a_stateful_model_carries_its_narrow_state():
    session = opstep.debug(model_path("silero"), model_feed("silero"), precision="float16")
    session.cont()
    state = session.outputs["stateN"]
    session.restart(carry=True)
    assert session.cont().reason == "done"
    np.testing.assert_array_equal(session.scope["state"], state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp16"}, 'Did you mean "float16"'),
        ({"precision": "float16", "float32_ops": ["sqare"]}, 'Did you mean "square"'),
        ({"precision": "float16", "float32_ops": 3}, "list of ops"),
        ({"float32_ops": ["square"]}, "give one too"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(opstep.Error, match=message):
        opstep.debug(*norm(), **options)
