import nbformat

from tests.widgets import lab


def test_the_first_notebook_goes_on_after_an_early_continue():
    notebook = nbformat.read(lab.ROOT / "notebooks/01-first-steps.ipynb", as_version=4)
    first, second, *rest = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    names = {}
    exec(first, names)
    assert names["s"].cont().reason == "done"
    exec(second, names)
    assert names["s"].ready[0].name == "/attention/MatMul"
    for source in rest:
        exec(source, names)
    assert names["s"].done
