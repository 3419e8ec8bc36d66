"""What the results of `keep_float32` and `repair_quantized` share."""

import os
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from opstep.analysis.findings import Finding
from opstep.analysis.repair.saving import SavedModel, finite_or_none
from opstep.analysis.report import Report
from opstep.session import Session


@dataclass(repr=False, eq=False, kw_only=True)
class Repair(Report):
    ok: bool
    """Whether the goal is met on every feed."""
    error: float
    """The largest relative L2 error of any output on any feed, with the changes."""
    held_out_error: float | None
    """The same on the feeds that were kept out of the search, with the changes that were chosen without them."""
    findings: list[Finding]
    session: Session
    interrupted: bool = False

    @property
    def call(self) -> int:
        return 1

    @abstractmethod
    def save(self, path: str | os.PathLike[str]) -> SavedModel: ...

    def to_dict(self) -> dict[str, Any]:
        errors = {"error": finite_or_none(self.error), "held_out_error": finite_or_none(self.held_out_error)}
        return {"ok": self.ok, **errors, **super().to_dict()}

    def _about_held_out(self, count: int) -> str:
        """The last sentence of a summary, with a space before it, or ""."""
        if not count:
            return " No feed was kept out of the search, so other inputs are unchecked: give three or more."
        if self.held_out_error is None:
            return ""
        joined = any(finding.kind == "held-out" for finding in self.findings)
        sequel = ", so the search went on with every feed" if joined else ""
        return f" On the {count:,} kept out of the search, the error was {self.held_out_error:.2g}{sequel}."
