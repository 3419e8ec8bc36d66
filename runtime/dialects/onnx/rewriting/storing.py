"""Writing a draft to its files, and asking ONNX's checker about them."""

import hashlib
from pathlib import Path

import onnx
from onnx import TensorProto

from opstep.runtime.dialects.onnx.encoding import write_tensor
from opstep.runtime.dialects.onnx.file import LARGE_TENSOR
from opstep.runtime.dialects.onnx.rewriting.draft import Draft, clear_data, copied, tensors_of

INLINE_BYTES = 2_000_000_000
"""A proto must stay below 2 GiB."""
_ALIGNMENT = 4096
"""Each weight starts on a page, so that a runtime can map it."""


def write_draft(draft: Draft, model_file: Path, data_file: Path, name: str) -> str | None:
    """Write the model. If its source had external data, or it is too large for one file, its weights go to `data_file`.

    Returns the name that the data file must then be given, which comes from `name` and its content. So it never
    replaces the weights of another model, not even those of an earlier one of this name.
    """
    model = copied(draft.model)
    held = [(tensor, draft.held[tensor.name]) for tensor in model.graph.initializer if tensor.name in draft.held]
    if len(draft.files) <= 1 and draft.nbytes < INLINE_BYTES:
        for tensor, weight in held:
            tensor.raw_data = write_tensor(weight.numpy()).raw_data
        model_file.write_bytes(model.SerializeToString())
        return None

    inline = [(tensor, None) for tensor in tensors_of(model) if len(tensor.raw_data) >= LARGE_TENSOR]
    digest = hashlib.sha256()
    with data_file.open("wb") as file:
        for tensor, stored in [*held, *inline]:
            data = tensor.raw_data if stored is None else write_tensor(stored.numpy()).raw_data
            file.write(bytes(-file.tell() % _ALIGNMENT))
            clear_data(tensor)
            tensor.data_location = TensorProto.EXTERNAL
            tensor.external_data.add(key="offset", value=str(file.tell()))
            tensor.external_data.add(key="length", value=str(len(data)))
            file.write(data)
            digest.update(len(data).to_bytes(8) + hashlib.sha256(data).digest())
    location = f"{name}.{digest.hexdigest()[:8]}.data"
    for tensor, _ in [*held, *inline]:
        tensor.external_data.add(key="location", value=location)
    model_file.write_bytes(model.SerializeToString())
    return location if held or inline else None


def new_complaint(written: Path, draft: Draft) -> str:
    """What ONNX's checker has against the file, if its source passes the same check. Otherwise ""."""
    for full in (True, False):
        if not (complaint := _complaint(written, full)):
            break
        if not _complaint(draft.source, full):
            return complaint
    return ""


def _complaint(model: Path | onnx.ModelProto, full: bool) -> str:
    try:
        onnx.checker.check_model(model, full_check=full)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        return str(error).strip().partition("\n")[0]
    return ""
