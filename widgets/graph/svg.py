"""A drawing as an SVG file that needs no script, style sheet or font of ours."""

import math
import unicodedata
from collections.abc import Iterator, Mapping
from html import escape
from typing import Any, TypeAlias

Data: TypeAlias = Mapping[str, Any]
Box: TypeAlias = Mapping[str, float]

_MARGIN = 20
_INK, _MUTED, _FAINT, _ACCENT, _NEXT, _BAD = "#1f2328", "#66696d", "#b3b4b6", "#1976d2", "#f5a300", "#d02a22"
_HEAT = "#7a35e0"
_SEVERITIES = {"fault": _BAD, "warning": "#b86e00", "note": _ACCENT}
_SIGNS = {"done": "✓", "next": "▶", "ready": "▷", "failed": "✕", "running": "↳", "blocked": "‖"}
_FAMILIES = {
    "layer": "#35598f",
    "norm": "#35705a",
    "pool": "#26707f",
    "activation": "#9c452f",
    "quantize": "#7d6420",
    "data": "#6f5283",
    "shape": "#7d6650",
    "control": "#993a70",
    "port": "#3d4450",
}


def to_svg(drawing: Data, look: Data, caption: str, most: tuple[int, int] | None = None) -> str:
    """With `most`, a width and a height, only so much is drawn, around the focus, and without tooltips."""
    window = _window(drawing, look.get("focus"), most)
    legend = look.get("legend")
    caption += (
        f" · {legend['title']}: {legend['low']} (pale) to {legend['high']} (dark)" if legend and legend["high"] else ""
    )
    x, y, width, height = (window[key] for key in ("x", "y", "width", "height"))
    parts = [
        *(_cluster(cluster) for cluster in drawing["clusters"] if _overlap(cluster["box"], window)),
        *_edges(drawing, look, window, tips=most is None),
        *(
            _node(node, state, look, tip=most is None)
            for node, state in zip(drawing["nodes"], [*look["states"], *[""] * len(drawing["nodes"])], strict=False)
            if _overlap(node["box"], window)
        ),
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height + 24}" role="img"'
        f' viewBox="{x} {y - 24} {width} {height + 24}" font-family="Helvetica, Arial, sans-serif" font-size="10.5">'
        f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="#fff"/>{"".join(parts)}'
        f'<rect x="{x}" y="{y - 24}" width="{width}" height="24" fill="#f1f2f3"/>'
        f"{_text(caption, x + 8, y - 8, width - 16, _INK)}</svg>"
    )


def printable(text: str) -> str:
    """Neither XML nor DOT can hold every character."""
    return "".join(char if char.isprintable() else " " if char.isspace() else "\ufffd" for char in text)


def _window(drawing: Data, focus: str | None, most: tuple[int, int] | None) -> Box:
    box = next(
        (node["box"] for node in drawing["nodes"] if node["id"] == focus),
        drawing["nodes"][0]["box"] if drawing["nodes"] else None,
    )
    window = {}
    for axis, (start, size, least) in enumerate([("x", "width", 560), ("y", "height", 0)]):
        whole = math.ceil(drawing["size"][axis]) + 2 * _MARGIN
        window[size] = max(min(whole, most[axis]) if most else whole, least)
        slack = whole - window[size]
        wanted = box[start] + (box[size] - window[size]) // 2 + _MARGIN if box else 0
        window[start] = (slack // 2 if slack <= 0 else min(max(wanted, 0), slack)) - _MARGIN
    return window


def _overlap(a: Box, b: Box) -> bool:
    return all(a[at] < b[at] + b[size] and b[at] < a[at] + a[size] for at, size in (("x", "width"), ("y", "height")))


def _width(text: str, size: float) -> float:
    return sum(size * (1 if unicodedata.east_asian_width(char) in "WF" else 0.54) for char in text)


def _text(text: str, x: float, y: float, room: float, colour: str, more: str = "", size: float = 10.5) -> str:
    text = printable(text[:300])
    while len(text) > 1 and _width(text, size) > room:
        text = text[:-2] + "…"
    return f'<text x="{x:g}" y="{y:g}" fill="{colour}"{more}>{escape(text)}</text>' if text else ""


def _tip(name: str) -> str:
    return f"<title>{escape(printable(name))}</title>"


def _tint(colour: str, share: float) -> str:
    return "#" + "".join(f"{round(255 - (255 - part) * share):02x}" for part in bytes.fromhex(colour[1:]))


def _cluster(cluster: Data) -> str:
    box = cluster["box"]
    place = " ".join(f'{key}="{value}"' for key, value in box.items())
    title = _text(cluster["title"], box["x"] + 9, box["y"] + 15, box["width"] - 12, _MUTED, ' font-weight="600"')
    return f'<rect {place} rx="9" fill="#fafcfe" stroke="#a4bfd9"/>{title}'


def _edges(drawing: Data, look: Data, window: Box, tips: bool) -> Iterator[str]:
    lit = set(look["lit"]["edges"]) if look["lit"] else set()
    taken, named = [node["box"] for node in drawing["nodes"]], set()
    for index, edge in enumerate(drawing["edges"]):
        xs, ys = zip(*edge["points"], strict=True)
        if not _overlap({"x": min(xs), "y": min(ys), "width": max(xs) - min(xs), "height": max(ys) - min(ys)}, window):
            continue
        start, *curve, tip = (f"{x:.0f},{y:.0f}" for x, y in edge["points"])
        angle = math.degrees(math.atan2(ys[-1] - ys[-2], xs[-1] - xs[-2]))
        colour = _ACCENT if index in lit else _MUTED if look["written"][index] and not lit else _FAINT
        yield (
            f'<path d="M{start}C{" ".join(curve)}" fill="none" stroke="{colour}" stroke-width="{1 + (index in lit)}">'
            f"{_tip(edge['name']) if tips else ''}</path>"
            f'<path d="M0 0l-7 3v-6z" transform="translate({tip}) rotate({angle:.0f})" fill="{colour}"/>'
        )
        label = look["labels"][index]
        place = {"x": round(xs[0]) + 6, "y": round(ys[0]) + 7, "width": _width(label, 10.5), "height": 11}
        if label and edge["name"] not in named and not any(_overlap(place, other) for other in taken):
            taken.append(place)
            named.add(edge["name"])
            yield _text(label, place["x"], place["y"] + 9, math.inf, _MUTED)


def _node(node: Data, state: str, look: Data, tip: bool) -> str:
    id, kind, box = node["id"], node["kind"], node["box"]
    width, height = box["width"], box["height"]
    finding = look["findings"].get(id, {})
    severity = _SEVERITIES.get(finding.get("severity", ""))
    family = _BAD if state == "failed" else severity or _FAMILIES.get(node["family"], "#565d68")
    colour, share = family, 0 if kind != "op" else 0.16 if state in ("waiting", "ready") else 1
    figure = ""
    if look.get("legend"):
        colour, (share, figure) = _HEAT, look["heat"].get(id, (0, ""))
    lettering = "#fff" if share > 0.6 else _INK
    outline = {"waiting": _FAINT, "": _FAINT, "ready": _NEXT}.get(state, family)
    ring = {"next": _NEXT, "running": _NEXT, "blocked": _BAD, "failed": _BAD}.get(state, severity)
    card = f'width="{width}" height="{height}" rx="{13 if kind == "port" else 6}"'
    end, dashes = ' text-anchor="end"', ' stroke-dasharray="3 2.5"' * (state == "waiting")
    badge = " · ".join(filter(None, [finding.get("badge"), look["compared"].get(id), look["badges"].get(id), figure]))
    parts = [
        _tip(node["name"]) if tip else "",
        f'<rect {card} fill="none" stroke="{ring}" stroke-width="7"/>' if ring else "",
        f'<rect x="3" y="3" {card} fill="#fff" stroke="{_FAINT}"/>' if kind == "group" else "",
        f'<rect {card} fill="{_tint(colour, share)}"/>',
        f'<path d="M0 26H{width}V{height - 6}q0 6-6 6H6q-6 0-6-6z" fill="#fff"/>' if node["rows"] else "",
        f'<rect {card} fill="none" stroke="{severity or outline}"{dashes}/>',
        _text(node["title"], 10, 17.5, width - 28, lettering, ' font-size="12" font-weight="600"', 12),
        _text(_SIGNS.get(state, ""), width - 8, 17.5, 20, lettering, end),
        _text(badge, width / 2 - 7, -6, math.inf, severity or _MUTED, end + ' font-weight="700"'),
        f'<circle cx="-3" cy="13" r="5" fill="{_BAD}"/>' if look["breakpoints"].get(id) == "on" else "",
    ]
    for row, (left, right) in enumerate(node["rows"]):
        y, room = 40.5 + 16 * row, width - 20 - _width(right, 10.5)
        parts += [_text(left, 10, y, room, _MUTED), _text(right, width - 8, y, width - 18, _MUTED, end)]
    dimmed = ' opacity=".4"' * bool(look["lit"] and id not in look["lit"]["nodes"])
    return f'<g transform="translate({box["x"]} {box["y"]})"{dimmed}>{"".join(parts)}</g>'
