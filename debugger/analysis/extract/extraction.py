"""`Session.extract`: a small ONNX model, its real inputs and a script, checked to show the same fault."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper

from opstep.analysis.compare.agreement import default_tolerance
from opstep.analysis.compare.distance import distance
from opstep.analysis.extract.cutting import Cut, between, cut
from opstep.analysis.findings import Finding
from opstep.analysis.report import Report, counted
from opstep.runtime.backends import get_backend
from opstep.runtime.dialects.onnx.encoding import write_tensor
from opstep.runtime.dialects.onnx.writer import write_model
from opstep.runtime.errors import UsageError
from opstep.runtime.extras import import_problem
from opstep.runtime.ir.program import Op
from opstep.runtime.ops.dialect import dialect_of
from opstep.runtime.values.tensor import Tensor, Value, tensors_in, to_python
from opstep.session import Session, debug, record_run, recorded_so_far

_DATA = "test_data_set_0"
_INLINE_BYTES = 1 << 30
_NO_FAULT = "No op fails, or makes a NaN or an Inf."


@dataclass(repr=False)
class Extraction(Report):
    folder: Path
    ops: tuple[Op, ...]
    fault: str | None
    """What the ops do in the session: "error", "nan", "inf", or None if they do none of these."""
    reproduced: bool
    """Whether the script, which was run, shows that same fault or, where there is none, the same outputs."""
    findings: list[Finding]
    session: Session
    call: int
    _iterations: tuple[int, ...]
    interrupted = False

    @property
    def summary(self) -> str:
        iteration = f" (iteration {', '.join(map(str, self._iterations))})" if any(self._iterations) else ""
        shows = _shows(self.reproduced, self.fault)
        return f'Wrote {counted(len(self.ops), "op")}{iteration} to "{self.folder}". reproduce.py {shows}.'

    @property
    def suspects(self) -> list[Op]:
        """The op that shows the fault, if one does."""
        return [finding.op for finding in self.findings if finding.severity == "fault" and finding.op]

    def to_dict(self) -> dict[str, Any]:
        own = {"folder": str(self.folder), "fault": self.fault, "reproduced": self.reproduced}
        return {**own, "ops": [op.name for op in self.ops], **super().to_dict()}


def extract(session: Session, chosen: Op | str | Iterable[Op | str], folder: str | os.PathLike[str]) -> Extraction:
    _check_folder(folder)
    given = list(chosen) if isinstance(chosen, Iterable) and not isinstance(chosen, str) else [chosen]
    if not given:
        raise UsageError("Name at least one op to extract.")
    so_far = recorded_so_far(session)
    places = [so_far.find_op(op) for op in given]
    block = places[0][0]
    ops, current = between(block, [op for _, op in places]), so_far.occurrence_in(block)
    inner = [op for outer in ops for body in outer.blocks.values() for _, op in body.walk()]
    if foreign := [op for op in (*ops, *inner) if not dialect_of(op).is_onnx]:
        raise UsageError(f"extract writes ONNX, which has no op like {foreign[0]}.")
    with closing(record_run(session)) as trace:
        case = cut(trace, block, ops, current)
    return write_case(session, case, folder, trace.call)


def write_case(session: Session, case: Cut, folder: str | os.PathLike[str], call: int, about: str = "") -> Extraction:
    """Write the files and run the script. `about` describes a case in which the session shows no fault."""
    _check_folder(folder)
    path = Path(folder).expanduser()
    tensors = (tensor for value in (case.inputs | case.outputs).values() for tensor in tensors_in(value))
    tolerance = default_tolerance(tensor.dtype for tensor in tensors)
    try:
        _write(case, tolerance, path, _provider(session), about)
    except OSError as error:
        raise UsageError(f'"{error.filename or path}" cannot be written: {error.strerror}.') from error

    reproduced, account = _run_script(path)
    kind = case.fault.kind if case.fault else None
    findings = [Finding("fault", *case.fault, call=call)] if case.fault else []
    findings.append(Finding("note" if reproduced else "warning", "script", None, account))
    if not reproduced:
        shows = _shows(_shows_in_opstep(case, tolerance, path, session.backend), kind)
        findings.append(Finding("note", "replay", None, f'On "{session.backend}" in opstep, the model {shows}.'))
    written = case.ops
    return Extraction(path, written, kind, reproduced, findings, session, call, case.occurrence[1:])


def _provider(session: Session) -> str:
    """The provider of ONNX Runtime that the session steps on, or else the CPU's."""
    return str(getattr(get_backend(session.backend), "provider", "CPUExecutionProvider"))


def _check_folder(folder: object) -> None:
    if not isinstance(folder, str | os.PathLike):
        raise UsageError(f"The folder is a path, not a {type(folder).__name__}. Give a range as (first, last).")


def _shows(same: bool, fault: str | None) -> str:
    verb = "shows" if same else "does not show"
    what = "fault" if fault else "outputs"
    return f"{verb} the same {what}"


def _write(case: Cut, tolerance: float, folder: Path, provider: str, about: str) -> None:
    """Names go only into data files. The script is the same for every model."""
    is_earlier_case = (folder / "case.json").exists() and (folder / _DATA).exists()
    if folder.is_dir() and any(folder.iterdir()) and not is_earlier_case:
        raise UsageError(f'The folder "{folder}" holds other files. Name a new or an empty one.')
    (folder / _DATA).mkdir(parents=True, exist_ok=True)
    for stale in [*(folder / _DATA).glob("*put_*.pb"), *folder.glob("weights.bin")]:
        stale.unlink()
    large = sum(weight.nbytes for weight in case.block.weights.values()) > _INLINE_BYTES
    onnx.save(write_model(case.block), folder / "model.onnx", save_as_external_data=large, location="weights.bin")
    for stem, values in (("input", case.inputs), ("output", case.outputs)):
        for index, (name, value) in enumerate(values.items()):
            (folder / _DATA / f"{stem}_{index}.pb").write_bytes(_proto(name, value).SerializeToString())
    record = {
        "description": case.fault.description if case.fault else about or _NO_FAULT,
        "fault": case.fault.kind if case.fault else None,
        "op": case.fault.op.name if case.fault else None,
        "provider": provider,
        "tolerance": tolerance,
        "inputs": _entries(case.block.inputs, case.inputs),
        "outputs": _entries(case.block.outputs, case.outputs),
    }
    (folder / "case.json").write_text(json.dumps(record, indent=2) + "\n")
    shutil.copyfile(Path(__file__).with_name("reproduce.py"), folder / "reproduce.py")


def _proto(name: str, value: Value) -> Any:
    if isinstance(value, Tensor):
        return write_tensor(value.numpy(), name)
    return numpy_helper.from_list(to_python(value), name)


def _entries(names: Iterable[str], values: Mapping[str, Value]) -> list[dict[str, str]]:
    return [{"name": name, "kind": "sequence" if isinstance(values.get(name), tuple) else "tensor"} for name in names]


def _run_script(folder: Path) -> tuple[bool, str]:
    """In a process of its own, as its readers will, and because a fault may crash ONNX Runtime."""
    if problem := import_problem("onnxruntime"):
        return False, f"The script was not run, because onnxruntime {problem}."
    command = [sys.executable, "-P", str((folder / "reproduce.py").resolve())]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    lines = (done.stdout or done.stderr).splitlines()
    if done.returncode not in (0, 1) or not lines:
        return False, f"The script crashed, with the status {done.returncode}."
    return done.returncode == 0, lines[-1].replace("\\'", "'")


def _shows_in_opstep(case: Cut, tolerance: float, folder: Path, backend: str) -> bool:
    feed = {name: to_python(value) for name, value in case.inputs.items()}
    replay = debug(folder / "model.onnx", feed, backend=backend)
    stop = replay.cont()
    if case.fault and case.fault.kind == "error":
        return stop.op is not None and stop.op.name == case.fault.op.name
    if not replay.done:
        return False
    return all(distance(replay.scope[name], value) <= tolerance for name, value in case.outputs.items())
