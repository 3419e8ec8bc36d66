"""Saving a changed model. It is checked, and run in ONNX Runtime, before it takes the place of any earlier file."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from opstep.analysis.findings import Finding
from opstep.analysis.report import Report
from opstep.runtime.archive.partial_files import flush_to_disk, partial_files
from opstep.runtime.dialects.onnx.rewriting.deployed import Run, RuntimeRefusal, runner
from opstep.runtime.dialects.onnx.rewriting.draft import Draft
from opstep.runtime.dialects.onnx.rewriting.storing import new_complaint, write_draft
from opstep.runtime.errors import UsageError
from opstep.runtime.extras import require

Verdict: TypeAlias = tuple[bool, float | None, str]
"""Whether a file's outputs are good, their error, and a sentence about them."""


@dataclass(repr=False, eq=False)
class SavedModel(Report):
    """Made by `.save(path)` of a repair, and by `Session.export`."""

    path: Path
    size: int
    """In bytes, with any file of weights."""
    ok: bool
    """Whether all was written, ONNX Runtime ran the file, and its outputs were good."""
    error: float | None
    """The largest relative L2 error of those outputs. None if it did not run."""
    findings: list[Finding]
    _verdict: str
    interrupted = False

    @property
    def summary(self) -> str:
        return f'Wrote "{self.path}", {format_size(self.size)}. {self._verdict}'

    def to_dict(self) -> dict[str, Any]:
        own = {"ok": self.ok, "path": str(self.path), "size": self.size, "error": finite_or_none(self.error)}
        return {**own, **super().to_dict()}

    def __fspath__(self) -> str:
        return str(self.path)


def save_model(
    draft: Draft,
    target: str | os.PathLike[str],
    judge: Callable[[Run], Verdict],
    *,
    provider: str | None = None,
    findings: Sequence[Finding] = (),
    others: Sequence[Path] = (),
) -> SavedModel:
    """`judge` is given a function that runs the file. `others` are more files that must not be overwritten."""
    require("onnxruntime", "Checking a saved model")
    path = check_target(target, [*draft.files, *others])
    added = None
    with partial_files(path, 2) as (model_file, data_file):
        try:
            files = [model_file]
            if location := write_draft(draft, model_file, data_file, path.name):
                files.append(path.parent / location)
                added = None if files[1].exists() else files[1]
                flush_to_disk(data_file)
                data_file.replace(files[1])
            if complaint := new_complaint(model_file, draft):
                raise UsageError(f'"{path}" was not written, because it would not pass ONNX\'s checker: {complaint}')
            try:
                ok, error, verdict = judge(runner(model_file, provider))
            except RuntimeRefusal as refusal:
                reason = str(refusal).replace(str(model_file), str(path))
                ok, error, verdict = False, None, f"It is unchecked, since ONNX Runtime cannot run it: {reason}"
            size = sum(file.stat().st_size for file in files)
            flush_to_disk(model_file)
            model_file.replace(path)
        except BaseException:
            if added is not None:
                added.unlink(missing_ok=True)
            raise
    saved = SavedModel(path, size, ok and not findings, error, list(findings), verdict)
    if not saved.ok:
        warnings.warn(" ".join([saved.summary, *(finding.message for finding in findings)]), stacklevel=3)
    return saved


def check_target(target: object, sources: Sequence[Path]) -> Path:
    if not isinstance(target, str | os.PathLike):
        raise UsageError(f"A file is named by a path, not a {type(target).__name__}.")
    path = Path(target).expanduser()
    if path.is_dir():
        raise UsageError(f'"{path}" is a folder. Name the file to write, such as "{path / "model.onnx"}".')
    if not path.parent.is_dir():
        raise UsageError(f'"{path}" cannot be written: there is no folder "{path.parent}".')
    if path.exists() and any(source.exists() and path.samefile(source) for source in sources):
        raise UsageError(f'"{path}" is a file of the source model, so it is not overwritten. Choose another name.')
    return path


def format_size(size: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(size) >= factor:
            return f"{size / factor:.3g} {unit}" if abs(size) < 999.5 * factor else f"{size / factor:.0f} {unit}"
    return f"{size:.0f} bytes"


def finite_or_none(number: float | None) -> float | None:
    """JSON has no infinity."""
    return number if number is not None and abs(number) < float("inf") else None
