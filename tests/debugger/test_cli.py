import json
import os

import numpy as np
import onnx
import pytest

from opstep.cli import main
from tests.programs import diamond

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
