"""compare, against tensors recorded elsewhere, against a torch module, and from the command line."""

import json
import pickle
import warnings

import numpy as np
import onnx
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from polygraphy.comparator import RunResults

import opstep
from opstep.cli import main
from tests.debugger.analysis.compare.test_compare import X, chain, renamed


def recording(model=None):
    return opstep.run(model or chain(shift=1), X, fetch=list("abcdy"), backend="onnxruntime")


def save_polygraphy(tensors, path):
    results = RunResults()
    results.add([tensors], runner_name="onnxrt")
    results.save(str(path))


SAVERS = {
    "npz": lambda tensors, path: np.savez(path, **tensors),
    "safetensors": safetensors.numpy.save_file,
    "json": save_polygraphy,
}


@pytest.mark.parametrize("suffix", SAVERS)
def test_files_of_tensors(tmp_path, suffix):
    path = tmp_path / f"tensors.{suffix}"
    SAVERS[suffix](recording(), path)
    assert opstep.compare(opstep.debug(chain(shift=1), X), path).ok
    result = opstep.compare(opstep.debug(chain(shift=1, gain=3), X), str(path))
    assert result.culprit.name == "scale" and result.rows[0].effect == pytest.approx(result.error, rel=1e-4)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(opstep.Error, match="is damaged"):
        opstep.compare(opstep.debug(chain(), X), path)


def test_bfloat16_in_safetensors(tmp_path):
    tensors = {name: torch.from_numpy(array).bfloat16() for name, array in recording().items()}
    safetensors.torch.save_file(tensors, tmp_path / "t.safetensors")
    result = opstep.compare(opstep.debug(chain(shift=1), X), tmp_path / "t.safetensors")
    assert result.ok and 1e-4 < result.error < 2**-8


def test_nothing_is_unpickled(tmp_path, monkeypatch):
    np.savez(tmp_path / "objects.npz", y=np.array([{}]))
    save_polygraphy({"y": torch.ones(2)}, tmp_path / "torch.json")
    torch.save({"y": torch.ones(2)}, tmp_path / "torch.pt")
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, lambda *_, **__: pytest.fail("unpickled"))
    for path in tmp_path.iterdir():
        with pytest.raises(opstep.Error, match=r"pickle.* never loaded"):
            opstep.compare(opstep.debug(chain(), X), path)


def test_recorded_tensors_under_other_names_pair_by_value():
    tensors = {f"layer {name}": array for name, array in reversed(recording().items())}
    result = opstep.compare(opstep.debug(chain(shift=1, gain=-3), X), tensors)
    assert result.culprit.name == "scale"
    assert {row.variable: row.reference for row in result.rows} == {name: f"layer {name}" for name in "abcdy"}


def test_a_sparse_recording_names_a_stretch_of_ops():
    tensors = recording()
    result = opstep.compare(opstep.debug(chain(shift=1, gain=3), X), {name: tensors[name] for name in "ac"})
    assert [op.name for op in result.rows[0].ops] == ["scale", "shift"] and result.culprit in result.rows[0].ops
    assert "has none of the outputs" in result.summary and "may arise there" in result.findings[0].message


def test_a_wrong_output_under_another_name_is_not_passed_over():
    tensors = recording()
    result = opstep.compare(opstep.debug(chain(shift=1), X), {"d": tensors["d"], "result": -tensors["y"]})
    assert result.culprit.name == "root" and result.error == pytest.approx(2)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.stem = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.mix = nn.Sequential(nn.Linear(6, 6), nn.GELU(), nn.LayerNorm(6))
        self.head = nn.Linear(6, 3)
        nn.init.normal_(self.stem[1].running_mean)

    def forward(self, image):
        x = self.stem(image)
        return self.head(x + self.mix(x))


@pytest.fixture(scope="module", params=["dynamo", "torchscript"])
def exported(request, tmp_path_factory):
    torch.manual_seed(0)
    net, image, path = Net().eval(), torch.randn(2, 1, 8, 8), tmp_path_factory.mktemp("torch") / "net.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(net, (image,), path, input_names=["image"], dynamo=request.param == "dynamo", verbose=False)
    return opstep.debug(path, {"image": image}), net.state_dict()


def module_with(state):
    net = Net()
    net.load_state_dict(state)
    return net


def test_an_export_agrees_with_its_module_submodule_by_submodule(exported):
    session, state = exported
    net = module_with(state)
    result = opstep.compare(session, net)
    assert result.ok and {row.verdict for row in result.rows} <= {"same", "rounding"}
    # The exporter folds the batch norm into the convolution.
    assert {row.reference for row in result.rows} == {"stem.1", "stem.2", "mix.0", "mix.1", "mix.2", "output"}
    assert net.training and net.stem[1].training and "eval mode" in result.findings[-1].message
    assert not any(module._forward_hooks for module in net.modules())


@pytest.mark.parametrize(
    ("key", "submodule", "op_type"),
    [
        ("stem.1.running_mean", "stem.1", "Conv"),
        ("mix.0.weight", "mix.0", "MatMul"),
        ("mix.2.bias", "mix.2", "LayerNormalization"),
        ("head.weight", "output", "MatMul"),
    ],
)
def test_a_module_that_changed_since_its_export(exported, key, submodule, op_type):
    session, state = exported
    result = opstep.compare(session, module_with({**state, key: state[key] + 0.3}).eval())
    assert (result.culprit.type, result.rows[0].reference) == (op_type, submodule)
    assert sum(row.verdict == "differs" for row in result.rows) == 1


def test_a_module_that_does_not_take_the_feed(exported):
    with pytest.raises(opstep.Error, match='fails on the session\'s feed, "image"'):
        opstep.compare(exported[0], torch.nn.Linear(3, 3))


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, model in [("good", chain(shift=1)), ("bad", chain(shift=1, gain=3)), ("other", renamed(chain(shift=1)))]:
        onnx.save(model, f"{name}.onnx")
    np.savez("feed.npz", **X)
    np.savez("doubled.npz", x=X["x"] * 2)
    np.savez("recorded.npz", **recording())


@pytest.mark.parametrize(
    ("words", "status", "culprit"),
    [
        ("bad.onnx good.onnx", 1, "scale"),
        ("bad.onnx other.onnx --feed feed.npz", 1, "scale"),
        ("bad.onnx good.onnx --tolerance 10", 0, None),
        ("bad.onnx good.onnx --outputs a", 0, None),
        ("bad.onnx recorded.npz --feed feed.npz", 1, "scale"),
        ("good.onnx --reference-backend onnxruntime", 0, None),
        ("good.onnx --precision float16", 0, None),
        ("good.onnx --feed feed.npz --reference-feed doubled.npz", 1, "feed:x"),
    ],
)
def test_the_command(files, capsys, words, status, culprit):
    assert main(["compare", *words.split(), "--json"]) == status
    assert json.loads(capsys.readouterr().out)["culprit"] == culprit
    assert main(["compare", *words.split()]) == status
    assert ("The outputs differ" if status else "The outputs agree") in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [("good.onnx", "Name a reference"), ("good.onnx recorded.npz", "need --feed"), ("good.onnx no.onnx", "no file")],
)
def test_the_command_refuses(files, capsys, words, message):
    assert main(["compare", *words.split()]) == 2
    assert message in capsys.readouterr().err
