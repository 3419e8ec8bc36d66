from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.backends import webgpu_or_skip

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))

# What a notebook's story depends on, by the start of its name.
EXPECTED = {
    "01": ["'circle': 0.97", 'Stopped after Div "/head/norm/Div"'],
    "02": ["(1, 12, 13, 13)"],
    "04": ['Stopped after Div "divide"', "Call 40. Stopped after"],
    "05": ["It reads: One op at a time", "The outputs agree", "The culprit is HardSigmoid"],
    "06": ["The culprit is Pow", "its outputs and float32's agree"],
    "07": ["The culprit is MatMulInteger", "which is within the tolerance of 0.12."],
    "11": ["[inf inf inf inf]", 'computes GlobalAveragePool "squeeze" wrongly', "The outputs agree"],
    "12": [
        " trois un quatre deux deux deux deux deux",
        "Call 5 of 8 parts",
        'feed "feed:position_ids"',
        "cache is right",
    ],
    "13": ["is the first bad one", "It is the gradient of sqrt, in: return squared.sqrt()", "No fault was found."],
}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs(path, tmp_path):
    if path.stem.endswith("gpu"):
        webgpu_or_skip()
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "Commit notebooks without their outputs."
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("application/vnd.jupyter.widget-view+json" in output.get("data", {}) for output in outputs)
    shown = "\n".join(output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs)
    for text in EXPECTED.get(path.name[:2], []):
        assert text in shown
