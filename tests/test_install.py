"""opstep as a user gets it: installed outside the checkout, with only the environment's own programs on PATH."""

import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

from tests.widgets import lab, models

pytestmark = pytest.mark.slow


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(folder):
    """Built from a copy, so that nothing left in the checkout's build folder gets in."""
    source = folder / "source"
    for name in output_of("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=lab.ROOT).split("\0"):
        if (lab.ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(lab.ROOT / name, source / name)
    output_of(sys.executable, "-m", "build", "--outdir", folder, source)
    shutil.rmtree(source)
    return next(folder.glob("*.whl"))


def git_url(folder):
    return f"git+{lab.ROOT.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_opstep_runs_and_draws_a_model(package, tmp_path):
    lab.need_chromium()
    programs, work = tmp_path / "venv/bin", tmp_path / "work"
    output_of(sys.executable, "-m", "venv", programs.parent)
    output_of(programs / "pip", "install", "--no-compile", package(tmp_path), cwd=tmp_path)
    assert not any(shutil.which(name, path=programs) for name in ("dot", "node"))
    bare = {"PATH": str(programs), "PYTHONPATH": ""}
    work.mkdir()
    nodes = [("left", "Neg", ["x"], "a"), ("right", "Abs", ["x"], "b"), ("join", "Mul", ["a", "b"], "y")]
    onnx.save(models.graph_of(nodes, "y"), work / "my model.onnx")
    np.savez(work / "feed.npz", x=np.float32([2, -3]))
    arguments = ["my model.onnx", "--feed", "feed.npz"]

    assert "[-4.  9.]" in output_of("opstep", "run", *arguments, cwd=work, env=bare)

    command = ["opstep", *arguments, "--no-browser", "--port=0"]
    with lab.server(command, work, **bare) as url, lab.browser(url) as notebook:
        page = notebook.page
        page.locator(".jp-Cell .cm-content").first.click()
        page.keyboard.press("Shift+Enter")
        expect(page.locator(".os-node")).to_have_count(5, timeout=lab.PATIENCE * 1000)
        rows = page.locator(".os-node .os-card").evaluate_all("all => all.map((n) => n.getBoundingClientRect().y)")
        assert len(set(map(round, rows))) == 4, "Graphviz puts the two branches side by side."
        page.get_by_role("button", name="Continue", exact=True).click()
        expect(page.get_by_role("grid", name="Values").locator("td")).to_have_text(["-4", "9"])
        assert notebook.value("opstep.__file__").startswith(str(programs.parent))
        assert notebook.errors == []
