"""torch's errors become typed failures, from which `diagnose` finds where the bad operand came from."""

import pytest
import torch
from torch.nn import functional as F

import opstep
from opstep.runtime.ops.failures import CountMismatch, DivisionByZero, IndexOutOfRange, SizeMismatch, WrongDtype

pytestmark = pytest.mark.filterwarnings("ignore:The call raised")

X, IDS = torch.ones(2, 3), torch.tensor([0, 5])
FROM_THE_IDS = 'comes from the feed "ids"[1] = 5'
FROM_AXIS_1 = 'comes from axis 1 of the feed "x"'

DOUBLES = torch.ones(4, 3, dtype=torch.float64)
CASES = {
    "embedding": (lambda x, ids: F.embedding(ids, x), IndexOutOfRange, FROM_THE_IDS),
    "a label": (lambda x, ids: F.cross_entropy(x, ids), IndexOutOfRange, FROM_THE_IDS),
    "the second of two indices": (lambda x, ids: x[torch.arange(2), ids], IndexOutOfRange, FROM_THE_IDS),
    "an index after a slice": (lambda x, ids: x[:, ids], IndexOutOfRange, FROM_THE_IDS),
    "gather": (lambda x, ids: x.gather(1, ids[:, None]), IndexOutOfRange, FROM_THE_IDS),
    "a write by index": (lambda x, ids: (x * 2).index_put_([ids], torch.ones(3)), IndexOutOfRange, FROM_THE_IDS),
    "a remainder": (lambda x, ids: ids.flip(0) % ids, DivisionByZero, 'comes from the feed "ids"[0] = 0'),
    "broadcasting": (lambda x, ids: x.neg() + ids, SizeMismatch, FROM_AXIS_1),
    "in place": (lambda x, ids: torch.ones(2, 1).add_(x), SizeMismatch, FROM_AXIS_1),
    "a product": (lambda x, ids: F.linear(x.relu(), torch.ones(4, 7)), SizeMismatch, FROM_AXIS_1),
    "channels": (lambda x, ids: F.conv1d(x[:, :, None], torch.ones(4, 7, 1)), SizeMismatch, FROM_AXIS_1),
    "cat": (lambda x, ids: torch.cat([x, torch.ones(1, 7)]), SizeMismatch, FROM_AXIS_1),
    "expand": (lambda x, ids: x.expand(-1, 7), SizeMismatch, FROM_AXIS_1),
    "a norm": (lambda x, ids: F.layer_norm(x, [7], torch.ones(7)), SizeMismatch, FROM_AXIS_1),
    "reshape": (lambda x, ids: x.t().reshape(-1, 4), CountMismatch, FROM_AXIS_1),
    "dtypes": (lambda x, ids: x.double() @ x.t(), WrongDtype, 'The float64 of "to_copy" starts at _to_copy'),
    "a weight's dtype": (lambda x, ids: x @ DOUBLES.t(), WrongDtype, 'of "t" is that of a stored constant'),
}


@pytest.mark.parametrize("name", CASES)
def test_the_origin_of_a_bad_operand_is_found(name):
    function, failure, origin = CASES[name]
    result = opstep.diagnose(opstep.record(function, X, IDS))
    assert isinstance(result.session.stop.error.__cause__, failure)
    assert origin in str(result) and result.culprit.source.file == __file__


def test_any_other_failure_keeps_torchs_words_and_gets_no_guess():
    (finding,) = opstep.diagnose(opstep.record(lambda x: torch.linalg.cholesky(-x @ x.t()), X)).findings
    assert "not positive-definite" in finding.message


def test_an_edit_can_cure_the_op_that_raised():
    session = opstep.debug(opstep.record(lambda x, ids: x[ids], X, IDS))
    assert session.cont().reason == "error"
    session.set("ids", [0, 1])
    assert session.cont().reason == "done" and session.outputs["output"].shape == (2, 3)


def test_a_nan_that_is_born_in_the_backward_pass_is_named_with_its_forward_line():
    weight = torch.tensor([0.0, 1, 2], requires_grad=True)

    def step(x):
        logarithms = (weight * x).log()
        loss = torch.where(weight > 0, logarithms, 0).sum()
        loss.backward()
        return loss

    result = opstep.diagnose(opstep.record(step, X))
    assert result.session.program.op(result.culprit.forward).type == "log"
    assert result.culprit.source.code == "logarithms = (weight * x).log()"
    assert f"test_failures.py:{result.culprit.source.line}" in result.summary
