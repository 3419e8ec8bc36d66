"""Replays of real models give the bits of eager torch: results, gradients and new weights."""

import pytest

import opstep
from opstep.runtime.dialects.aten.allowed import computes_on_tensors
from tests.runtime.dialects.aten import workloads
from tests.runtime.dialects.aten.eager import check_replay


@pytest.mark.parametrize(
    "make",
    [
        workloads.gpt2_generation,
        pytest.param(workloads.resnet_training, marks=pytest.mark.slow),
        pytest.param(workloads.gpt2_training, marks=pytest.mark.slow),
        pytest.param(workloads.vit_training, marks=pytest.mark.slow),
    ],
)
def test_a_replay_has_the_bits_of_eager_torch(make):
    program = check_replay(make)
    assert not program.notes
    assert all(map(computes_on_tensors, {op.type for op in program.ops})), "it could not be saved"
    assert all(op.source is not None for op in program.ops if op.type != "alias")


@pytest.mark.slow
@pytest.mark.parametrize("make", [workloads.gpt2_generation, workloads.gpt2_training, workloads.resnet_training])
def test_a_healthy_call_has_no_fault(make):
    function, args, _ = make()
    result = opstep.diagnose(opstep.record(function, *args))
    assert result.ok, result
