import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import opstep
import opstep.runtime.dialects
from opstep.runtime.errors import ModelError, OpError
from opstep.runtime.ops.dialect import dialect_of, dialects, roles_of, writable_as_onnx
from tests.programs import nested, parse

PADDLE = Path(__file__).parent / "dialects/paddle/fixtures/pir/control"

TOY = """
    from pathlib import Path

    from opstep.runtime.ir.program import Block, Op, Program, Variable
    from opstep.runtime.ops.dialect import Dialect
    from opstep.runtime.ops.registry import Kernel

    class Toy(Dialect):
        model_files = ".toy file"

        def models_in(self, folder):
            return list(folder.glob("*.toy"))

        def read(self, source):
            if not isinstance(source, Path) or source.suffix != ".toy":
                return None
            x, y = Variable("x"), Variable("y")
            op = Op("only", source.read_text(), ("x",), ("y",), domain="toy")
            return Program("toy", Block("main", (op,), ("x",), ("y",), {"x": x, "y": y}, {}), (x,), (y,))

        def owns(self, op):
            return op.domain == "toy"

        def kernel(self, op):
            return Kernel(lambda x: 2 * x) if op.type == "double" else None

    DIALECT = Toy()
"""


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """A new format, which is one folder among the dialects."""
    (folder := tmp_path / "dialects/toy").mkdir(parents=True)
    (folder / "__init__.py").touch()
    (folder / "dialect.py").write_text(textwrap.dedent(TOY))
    monkeypatch.setattr(opstep.runtime.dialects, "__path__", [*opstep.runtime.dialects.__path__, str(folder.parent)])
    dialects.cache_clear()
    yield tmp_path / "model.toy"
    dialects.cache_clear()


def test_a_new_format_is_one_folder(toy):
    with pytest.raises(ModelError, match=r"no \.toy file"):
        opstep.load(toy.parent)
    toy.write_text("double")
    for backend in ("numpy", "onnxruntime"):
        assert opstep.run(toy.parent, np.float32([1, 2]), backend=backend)["y"].tolist() == [2, 4]
    toy.write_text("halve")
    with pytest.raises(OpError, match=r'no kernel for toy.halve. Write one with `@opstep.kernel\("halve"'):
        opstep.run(toy, np.float32([1, 2]))


def test_only_onnx_ops_can_be_written_as_onnx():
    session = opstep.debug(*nested())
    assert [op.type for op in session.program.ops if not writable_as_onnx(op)] == ["feed", "feed", "fetch", "fetch"]
    assert not any(writable_as_onnx(op) for _, op in opstep.load(PADDLE).block.walk())
    builder = opstep.Builder()
    channel = builder.channel("float32", 1)
    builder.cond(True, lambda: builder.close(channel))
    assert not writable_as_onnx(builder.build().ops[-1])


def test_an_onnx_model_may_use_the_domain_of_another_format():
    opstep.load(PADDLE)
    model = parse("g (float[2] x) => (float[2] y) { y = pd_op.relu(x) }")
    program = opstep.load(model)
    assert dialect_of(program.ops[0]).is_onnx
    assert "no kernel of its own" in " ".join(program.notes)


def test_operands_have_the_names_that_their_format_gives_them():
    op = opstep.load(parse("g (float[2] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }")).ops[0]
    assert roles_of(op) == (("data", "indices"), ("",))
    assert all(roles_of(op) == op.slots for op in opstep.load(PADDLE).ops if op.slots)


def test_paddles_kernels_are_imported_only_for_a_paddle_model():
    script = (
        "import sys, opstep; loaded = lambda: print('opstep.runtime.dialects.paddle.kernels' in sys.modules); "
        f"opstep.run(*opstep.examples.shapes()); loaded(); opstep.load({str(PADDLE)!r}); loaded()"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "True"]
