"""Writes the tables of ops.md from the kernel registry. Run it as `python docs/generate_ops.py`."""

from pathlib import Path

from onnx import defs

import opstep.runtime.dialects.onnx.kernels  # noqa: F401
from opstep.runtime.dialects.onnx.functions import has_definition
from opstep.runtime.ops.registry import KERNELS, built_in

PAGE = Path(__file__).with_name("ops.md")
MARKER = "<!-- The rest is written by generate_ops.py. -->\n"
OLDEST = 6
STRUCTURAL = {"Constant": "weight", "If": "block", "Loop": "block", "Scan": "block", "SequenceMap": "block"}


def runs_as(domain: str, op_type: str, version: int) -> str:
    if kernel := built_in(domain, op_type, version):
        return "host kernel" if kernel.host_only else "kernel"
    return STRUCTURAL.get(op_type) or ("function" if has_definition(domain, op_type, version) else "MISSING")


def standard_rows() -> list[str]:
    rows = []
    for op_type in sorted({schema.name for schema in defs.get_all_schemas_with_history() if not schema.domain}):
        opsets = [v for v in range(OLDEST, defs.onnx_opset_version() + 1) if defs.has(op_type, v)]
        ways = dict.fromkeys(runs_as("", op_type, version) for version in opsets)
        rows.append(f"| {op_type} | {opsets[0]} | {', then '.join(ways)} |")
    return rows


def page() -> str:
    """The page as it should be: its own introduction, then current tables."""
    others = sorted(key for key in KERNELS if key[0] == "com.microsoft" or not (key[0] or defs.has(key[1])))
    lines = [
        "## The default domain\n\n| Op | From opset | Runs as |\n|---|---|---|",
        *standard_rows(),
        "\n## ONNX Runtime's contrib ops\n\n| Op | Domain | Runs as |\n|---|---|---|",
        *(f"| {op_type} | {domain or 'default'} | {runs_as(domain, op_type, 2**30)} |" for domain, op_type in others),
    ]
    return PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER + "\n" + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
