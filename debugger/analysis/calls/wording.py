"""Saying which call something is about."""

from collections.abc import Iterable
from dataclasses import replace

from opstep.analysis.findings import Finding


def in_their_calls(findings: Iterable[Finding]) -> list[Finding]:
    """The findings, each with its call at the start of its message."""
    return [replace(finding, message=f"Call {finding.call:,}: {finding.message}") for finding in findings]


def spanned(first: int, last: int) -> str:
    return f"call {first:,}" if first == last else f"calls {first:,} to {last:,}"
