"""Saved recordings, and the ops that a file may name."""

import dataclasses
import subprocess
import sys

import pytest
import torch

import opstep
from opstep.runtime.dialects.aten.allowed import computes_on_tensors
from opstep.runtime.dialects.aten.dialect import Aten
from tests.runtime.dialects.aten.eager import assert_same_bits


def recorded_step():
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(40, 30), torch.nn.Dropout(), torch.nn.Linear(30, 1))
    optimizer = torch.optim.Adam(module.parameters())

    def step(x):
        with torch.autocast("cpu", torch.bfloat16):
            loss = module(x.t()).square().mean()
        loss.backward()
        optimizer.step()
        return loss, x[0].tolist()

    return opstep.record(step, torch.randn(40, 8))


def test_a_session_is_restored_with_its_edits_and_breakpoints(tmp_path):
    session = opstep.debug(recorded_step())
    session.set("2.bias", [3])
    line = session.program.op("ones_like").source.line
    session.break_at(source=f"test_saving.py:{line}", hit=1)
    session.run_to("addmm")
    session.save(tmp_path / "step.opstep")

    restored = opstep.restore(tmp_path / "step.opstep")
    assert restored.position == session.position
    for each in (session, restored):
        assert each.cont().op.name == "ones_like"
        assert each.cont().reason == "done"
    for name, got in restored.outputs.items():
        assert_same_bits(got, session.outputs[name], name)
    for op, twin in zip(session.program.ops, restored.program.ops, strict=True):
        assert (op.source, op.module, op.forward, op.slots) == (twin.source, twin.module, twin.forward, twin.slots)


def test_a_saved_program_runs_in_another_process_on_its_default_feed(tmp_path):
    program = recorded_step()
    program.save(tmp_path / "step.opstep")
    code = "import sys, opstep; print(opstep.run(sys.argv[1])['0.weight@GRAD'].tobytes().hex())"
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "step.opstep"], text=True)
    assert printed.strip() == opstep.run(program)["0.weight@GRAD"].tobytes().hex()


@pytest.mark.parametrize(
    "op_type",
    [
        *("from_file", "from_file.out", "save", "_print", "warn", "manual_seed", "set_grad_enabled"),
        *("set_.source_Storage", "set_.source_Tensor", "resize_", "_resize_output_", "_reshape_alias", "set_data"),
        *("record_stream", "_cufft_clear_plan_cache", "_cudnn_init_dropout_state", "_backward"),
        *("_sparse_coo_tensor_unsafe", "_nested_view_from_buffer", "_foobar"),
        *("profiler::_record_function_enter", "aten::from_file", "__class__", "add.__call__", "no_such_op", ""),
    ],
)
def test_a_file_may_not_name_an_op_that_does_more_than_compute(op_type, tmp_path, monkeypatch):
    program = opstep.record(torch.neg, torch.ones(2))
    block = dataclasses.replace(program.block, ops=(dataclasses.replace(program.ops[0], type=op_type),))
    program = dataclasses.replace(program, block=block)
    with pytest.raises(opstep.Error, match="only those of torch's own ops that just compute on tensors"):
        program.save(tmp_path / "bad.opstep")
    assert not list(tmp_path.iterdir())

    with monkeypatch.context() as patch:
        patch.setattr(Aten, "check_saved", lambda self, op: None)
        program.save(tmp_path / "bad.opstep")
    with pytest.raises(opstep.Error, match="only those of torch's own ops that just compute on tensors"):
        opstep.load(tmp_path / "bad.opstep")


def test_the_ops_that_torch_calls_its_core_may_be_saved():
    names = [name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    parts = [name.partition(".") for name in names]
    overloads = [getattr(getattr(torch.ops.aten, stem), variant or "default") for stem, _, variant in parts]
    core = [name for name, overload in zip(names, overloads, strict=True) if torch.Tag.core in overload.tags]
    assert len(core) > 150
    # A recording holds neither of these: the first becomes a guard, and the second moves a window.
    assert {name for name in core if not computes_on_tensors(name)} == {"_local_scalar_dense", "resize_"}


def test_a_tensor_read_from_a_file_is_stored_and_the_file_is_not_needed(tmp_path):
    (tmp_path / "data").write_bytes(bytes([1, 2, 3]))
    program = opstep.record(lambda: torch.from_file(str(tmp_path / "data"), size=3, dtype=torch.uint8) + 1)
    (tmp_path / "data").unlink()
    program.save(tmp_path / "read.opstep")
    assert opstep.run(tmp_path / "read.opstep")["output"].tolist() == [2, 3, 4]


def test_an_op_of_another_library_replays_but_is_not_saved(tmp_path):
    with torch.library._scoped_library("opstep_test", "FRAGMENT") as library:
        library.define("tripled(Tensor x) -> Tensor")
        library.impl("tripled", lambda x: x * 3, "CPU")
        program = opstep.record(torch.ops.opstep_test.tripled, torch.ones(2))
        assert opstep.run(program, [1, 2])["output"].tolist() == [3, 6]
        with pytest.raises(opstep.Error, match="opstep_test::tripled"):
            program.save(tmp_path / "custom.opstep")
