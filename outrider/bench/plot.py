"""Runs' decode speeds as an SVG bar chart, by category."""

import itertools
import re
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

_COLOURS = ("#16785a", "#7fc4ac", "#8a8f98", "#c4c7cc", "#d9860b", "#7a68e0")
_WIDTH, _LEFT, _LONGEST_BAR = 720, 150, 520
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")  # XML forbids these
_BAR, _GAP, _LEGEND_LINE = 15, 12, 18


def plot(runs: Sequence[Mapping[str, Any]]) -> str:
    """Each run is what `summarize` gives, with a `label`."""
    speeds = [
        {name: figures["decode_tok_s"] or 0 for name, figures in [*run["by_category"].items(), ("all", run)]}
        for run in runs
    ]
    scale = _LONGEST_BAR / max(1e-9, *(speed for run in speeds for speed in run.values()))
    parts, y = [_text(16, 26, "Decode speed, in tokens a second", 'font-weight="bold" font-size="15"')], 38
    for run, colour in zip(runs, itertools.cycle(_COLOURS)):
        parts += [_bar(16, y, 12, colour), _text(34, y + 11, run["label"])]
        y += _LEGEND_LINE
    for category in dict.fromkeys(name for run in speeds for name in run):
        y += _GAP
        parts.append(_text(_LEFT - 8, y + len(runs) * _BAR // 2 + 4, category[:22], 'text-anchor="end"'))
        for found, colour in zip(speeds, itertools.cycle(_COLOURS)):
            if speed := found.get(category):
                parts += [
                    _bar(_LEFT, y, speed * scale, colour),
                    _text(_LEFT + speed * scale + 5, y + 11, f"{speed:.1f}"),
                ]
            y += _BAR
    size = f'width="{_WIDTH}" height="{y + 16}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])


def _bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y}" width="{length:.0f}" height="{_BAR - 2}" fill="{colour}"/>'


def _text(x: float, y: float, content: str, style: str = "") -> str:
    shown = escape(_NOT_XML.sub("\N{REPLACEMENT CHARACTER}", content))
    return f'<text x="{x:.0f}" y="{y}" {style}>{shown}</text>'
