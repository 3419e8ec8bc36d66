import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import opstep
from opstep.cli import main
from tests.debugger.analysis.checks.test_check_optimized import X, gelu
from tests.programs import diamond, parse

NAME = 'it\'s "mine"\\.onnx'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, feed = diamond()
    onnx.save(model, NAME)
    np.savez("feed.npz", **feed)


def test_run(capsys):
    assert main(["run", NAME, "--feed", "feed.npz", "--fetch", "y", "--fetch", "a"]) == 0
    assert capsys.readouterr().out == "y: float32[2]\n[11. 42.]\na: float32[2]\n[-1. -2.]\n"
    assert main(["run", NAME]) == 0
    assert capsys.readouterr().err.startswith("note: No feed was given")


@pytest.mark.parametrize("words", [["run", "feed.npz"], ["missing.onnx"], [NAME, "--feed", "missing.npz"]])
def test_errors_are_one_line(capsys, words):
    assert main(words) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert sorted(os.listdir()) == ["feed.npz", NAME]


def test_the_notebook_opens_the_model_and_is_never_overwritten(monkeypatch):
    opened = []

    def execv(program, command):
        opened.append(command[3])
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "execv", execv)
    for words in ([NAME, "--feed", "feed.npz"], [NAME], [NAME, "--feed", "feed.npz"]):
        main(words)
    assert opened[0] == opened[2] != opened[1]
    with open(opened[0]) as file:
        source = json.load(file)["cells"][0]["source"]
    variables = {}
    exec(source, variables)
    variables["s"].cont()
    assert variables["s"].outputs["y"].tolist() == [11, 42]


def saved(body, **feeds):
    """A model file, and a folder with an .npz file for each feed."""
    onnx.save(parse(f"g (float[b, 2] x) => (float[b, 2] y) <int64[1] rows = {{0}}> {{ {body} }}"), "model.onnx")
    os.mkdir("feeds")
    for name, x in feeds.items():
        np.savez(f"feeds/{name}.npz", x=np.float32(x))
    return "model.onnx"


def printed(capsys, *words):
    status = main([*words, "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_sweep_takes_a_folder_or_files(capsys):
    model = saved("[root] y = Sqrt(x)", f1=[[1, 2]], f10=[[-1, 2]], f2=[[1, -2]])
    Path("feeds/._f1.npz").write_bytes(b"not an archive")
    Path("feeds/notes.txt").write_text("not a feed")
    for words in (["feeds"], ["--feed", "feeds"], ["feeds/f1.npz", "feeds/f2.npz", "feeds/f10.npz"]):
        status, result = printed(capsys, "sweep", model, *words)
        assert (status, result["count"], result["suspects"]) == (1, 3, ["root"])
        assert list(result["failures"]) == ["f2.npz", "f10.npz"]
    assert main(["sweep", model, "feeds/f1.npz"]) == 0
    assert list(opstep.sweep(model, "feeds").failures) == ["f2.npz", "f10.npz"]


def test_a_damaged_feed_fails_alone(capsys):
    model = saved("y = Sqrt(x)", good=[[1, 2]])
    Path("feeds/bad.npz").write_bytes(b"not an archive")
    status, result = printed(capsys, "sweep", model, "feeds")
    assert (status, result["count"], list(result["failures"])) == (1, 2, ["bad.npz"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sweep", NAME], "needs feeds"),
        (["sweep", NAME, "nowhere"], "no 'nowhere'"),
        (["sweep", NAME, "empty"], "no .npz files"),
        (["check-batch", NAME], "needs --feed"),
        (["check-optimized", NAME, "--config", "key"], "KEY=VALUE"),
        (["diagnose", NAME, "--precision", "float16", "--float32-op", "nothing*"], "does not match"),
    ],
)
def test_the_analyses_refuse(capsys, words, message):
    os.mkdir("empty")
    assert main(words) == 2 and message in capsys.readouterr().err


def test_op_options_take_globs(capsys):
    model = saved('["/norm/Mul"] s = Mul(x, x) ["/norm/Sqrt"] r = Sqrt(s) y = Div(x, r)', large=[[300, 1]])
    command = ["sweep", model, "feeds", "--precision", "float16"]
    assert main(command) == main([*command, "--float32-op", "/norm/M*"]) == 1
    assert main([*command, "--float32-op", "/norm/*"]) == 0


def test_a_folder_of_feeds_is_checked_up_to_the_first_fault(capsys):
    model = saved("[most] m = ReduceMax(x, rows) y = Mul(x, m)", a=[[1, 2], [1, 2]], b=[[1, 2], [3, 4]], c=[[0, 0]])
    status, result = printed(capsys, "check-batch", model, "--feed", "feeds")
    assert (status, result["feed"], result["culprit"]) == (1, "b.npz", "most")
    assert main(["diagnose", model, "--feed", "feeds"]) == 0 and "with 3 feeds" in capsys.readouterr().out


def test_check_optimized(capsys):
    onnx.save(gelu(), "gelu.onnx")
    np.savez("x.npz", **X)
    command = ["check-optimized", "gelu.onnx", "--feed", "x.npz"]
    approximate = ["--config", "optimization.enable_gelu_approximation=1"]
    status, result = printed(capsys, *command, *approximate)
    assert (status, result["optimizers"], result["culprit"]) == (1, ["GeluApproximation"], "erf")
    assert main(command) == main([*command, *approximate, "--level", "basic"]) == 0
