"""docs/ops.md says what the registry holds, and the registry holds all of the standard."""

import onnx
import pytest

from docs import generate_ops


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="the page lists the ops of a later onnx")
def test_the_page_is_current():
    assert generate_ops.PAGE.read_text(encoding="utf-8") == generate_ops.page(), "Run python docs/generate_ops.py."


def test_every_op_runs_at_every_opset():
    rows = generate_ops.standard_rows()
    assert len(rows) > 190
    assert [row for row in rows if "MISSING" in row] == []
