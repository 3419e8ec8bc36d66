"""Error against size, as a small picture for a repair's result."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from opstep.analysis.repair.saving import format_size

_WIDTH, _HEIGHT = 520, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 470, 22, 180
_TRIED, _CHOSEN, _GOAL = "#4c84d6", "#1e9e55", "#c77700"
_DECADES = 5
"""Below the largest error by more than this, errors are drawn on the lowest line."""
_LEAST_SPAN = 0.05
"""The axis spans at least this share of the size, so that a few bytes do not look like a price."""


class Point(NamedTuple):
    """A model that a search has run."""

    size: int
    error: float
    label: str
    is_partial: bool = False
    """Whether it was given up at a feed that it failed, so that other feeds may be further off."""


def error_against_size(points: Sequence[Point], chosen: Point, tolerance: float | None) -> str:
    """SVG, in the colour of the text around it. The first point is the model before the search."""
    errors = [error for error in (*(point.error for point in points), tolerance or 0) if 0 < error < math.inf]
    if len(points) < 2 or not errors:
        return ""
    top = math.floor(math.log10(max(errors))) + 1
    bottom = max(math.floor(math.log10(min(errors))), top - _DECADES)
    if not all(point.error for point in points):
        bottom -= 1
    least = min(point.size for point in points)
    most = max(least * (1 + _LEAST_SPAN), *(point.size for point in points))

    def x(size: float) -> float:
        return _LEFT + 12 + (_RIGHT - _LEFT - 24) * (size - least) / (most - least or 1)

    def y(error: float) -> float:
        decade = min(max(math.log10(error), bottom), top) if error else bottom
        return _BOTTOM - (_BOTTOM - _TOP) * (decade - bottom) / (top - bottom)

    parts = [_text(_LEFT, 12, "error (relative L2)", "start"), _text((_LEFT + _RIGHT) / 2, _HEIGHT - 6, "size")]
    for decade in range(bottom, top + 1):
        level, label = y(10.0**decade), f"{10.0**decade:g}"
        if decade == bottom and any(point.error < 10.0**bottom for point in points):
            label = f"≤ {label}"
        parts += [
            _rule(level, 'stroke="currentColor" opacity=".15"'),
            _text(_LEFT - 6, level + 4, label, "end"),
        ]
    ticks = {format_size(size): size for size in (most, (least + most) / 2, least)}
    parts += [_text(x(size), _BOTTOM + 16, label) for label, size in ticks.items()]
    if tolerance:
        parts.append(_rule(y(tolerance), f'stroke="{_GOAL}" stroke-dasharray="4 3"'))
        parts.append(_text(_RIGHT + 4, y(tolerance) + 4, "goal", "start", _GOAL))
    for point in [*(point for point in points if point != chosen), chosen]:
        radius, colour = (6, _CHOSEN) if point == chosen else (3.5, _TRIED)
        title = escape(f"{point.label}: {format_size(point.size)}, off by {point.error:.2g}")
        centre = f'cx="{x(point.size):.1f}" cy="{y(point.error):.1f}"'
        paint = f'stroke="{colour}" fill="{colour}" fill-opacity="{0 if point.is_partial else 1}"'
        parts.append(f'<circle {centre} r="{radius}" {paint}><title>{title}</title></circle>')
    if points[0] != chosen:
        parts.append(_text(x(points[0].size), y(points[0].error) - 7, "before", "middle", _TRIED))
    side, anchor = (10, "start") if chosen.size - least < most - chosen.size else (-10, "end")
    parts.append(_text(x(chosen.size) + side, y(chosen.error) + 4, "chosen", anchor, _CHOSEN))
    if any(point.is_partial for point in points):
        parts.append(_text(_RIGHT, 12, "○ given up early", "end", _TRIED))
    return (
        f'<svg role="img" aria-label="Error against size" viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" '
        f'style="display:block;max-width:100%;margin:8px 0;font:11px sans-serif">{"".join(parts)}</svg>'
    )


def _rule(level: float, style: str) -> str:
    return f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{level:.1f}" y2="{level:.1f}" {style}/>'


def _text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "currentColor") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'
