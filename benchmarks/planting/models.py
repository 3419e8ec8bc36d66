"""The real models of the benchmark. They keep their trained weights, but are cut so that a run takes milliseconds."""

import functools
import warnings

import numpy as np
import onnx

from tests.real_models import T5, TEXT, cached, model_path, rendered_text

IN_TORCH = ("minilm", "resnet", "t5")
_WORDS = TEXT.split()
_LENGTH = 24


def feeds(name):
    """The first is compared on, and all calibrate a quantizer."""
    lines = [" ".join(_WORDS[n : n + 15]) for n in range(4)]
    if name in ("minilm", "t5"):
        return [_tokens(name, line) for line in lines]
    feed, height, width = {
        "ocr-cls": ("x", 48, 128),
        "ocr-rec": ("x", 48, 96),
        "ocr-det": ("x", 64, 96),
        "resnet": ("pixel_values", 64, 64),
    }[name]
    return [{feed: rendered_text(height, width, line[2:])} for line in lines]


def original(name):
    """As ONNX. PP-OCR's classifier and detector end before their last squashing op, which hides most faults."""
    if name in IN_TORCH:
        return exported(name, "torchscript")
    model = onnx.load(model_path(name))
    squashing = [node for node in model.graph.node if node.op_type in ("Softmax", "Sigmoid")][-1]
    if name != "ocr-rec":
        del model.graph.node[list(model.graph.node).index(squashing) :]
        model.graph.output[0].name = squashing.input[0]
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}.{number}"
    return model


def exported(name, exporter):
    """At opset 14 the tracing exporter spells LayerNorm out, as in most files that are shipped."""
    import torch

    def make(folder):
        feed = {key: torch.from_numpy(array) for key, array in feeds(name)[0].items()}
        options = {"dynamo": True, "verbose": False} if exporter == "dynamo" else {"dynamo": False, "opset_version": 14}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(module(name), (*feed.values(),), folder / "m.onnx", input_names=list(feed), **options)

    return onnx.load(cached(f"planting-{name}-{exporter}", make) / "m.onnx")


@functools.cache
def module(name):
    """MiniLM and T5's encoder with three layers, or ResNet-50 with the first two blocks of its first three stages."""
    import torch
    import transformers

    class Text(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state

    class Image(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, pixel_values):
            return self.model(pixel_values).pooler_output

    if name == "resnet":
        model = transformers.ResNetModel.from_pretrained("microsoft/resnet-50")
        del model.encoder.stages[3:]
        for stage in model.encoder.stages:
            del stage.layers[2:]
        return Image(model).eval()
    if name == "minilm":
        model = transformers.BertModel.from_pretrained(_REPOSITORIES[name], attn_implementation="eager")
        model.pooler, layers = None, model.encoder.layer
    else:
        model = transformers.T5EncoderModel.from_pretrained(T5, attn_implementation="eager")
        layers = model.encoder.block
    del layers[3:]
    table = model.get_input_embeddings().weight[_vocabulary(name)]
    model.set_input_embeddings(torch.nn.Embedding.from_pretrained(table.detach()))
    return Text(model).eval()


_REPOSITORIES = {"minilm": "sentence-transformers/all-MiniLM-L6-v2", "t5": T5}


@functools.cache
def _tokenizer(name):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(_REPOSITORIES[name], "tokenizer.json"))
    tokenizer.no_padding()
    return tokenizer


def _vocabulary(name):
    """The embedding table keeps only the rows of these tokens. The first pads."""
    return sorted({0, *_tokenizer(name).encode(TEXT).ids, *_tokenizer(name).encode(" ".join(_WORDS[1:])).ids})


def _tokens(name, line):
    rows = {token: row for row, token in enumerate(_vocabulary(name))}
    ids = [rows.get(token, 0) for token in _tokenizer(name).encode(line).ids][: _LENGTH - 2]
    padding = [0] * (_LENGTH - len(ids))
    return {"input_ids": np.array([ids + padding]), "attention_mask": np.array([[1] * len(ids) + padding])}
