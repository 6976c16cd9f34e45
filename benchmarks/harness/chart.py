"""Our rates over the peers', as an SVG with no background, in middle tones that show on light and on dark."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from html import escape

from benchmarks.harness.figures import Effort, Headline

_WIDTH, _LEFT, _RIGHT, _TOP, _ROW = 880, 400, 810, 44, 26
_INK, _AHEAD, _BEHIND = "#777f89", "#2f81f7", "#d9650f"
_END, _TIMES = 'text-anchor="end"', "\N{MULTIPLICATION SIGN}"


def draw(headlines: Sequence[Headline], effort: Effort) -> str:
    values = [value for headline in headlines for value in headline.ratios]
    low, high = min(1, *values) / 1.3, max(2, *values) * 1.3

    def x(ratio: float) -> int:
        return round(_LEFT + (_RIGHT - _LEFT) * math.log(ratio / low) / math.log(high / low))

    bottom = _TOP + _ROW * len(headlines)
    title = "A quick run, which measures nothing" if effort.quick else "Our rate over that of the faster peer named"
    legend = f"Dot: the median of {effort.runs}. Line: their range."
    parts = [f"<title>{title}</title>", _text(0, 20, title, 'font-weight="bold"'), _text(_WIDTH, 20, legend, _END)]
    for tick in (digit * 10.0**power for power in range(-3, 4) for digit in (1, 2, 5)):
        if low <= tick <= high:
            parts.append(
                f'<path d="M{x(tick)} {_TOP}V{bottom}" stroke="{_INK}" opacity="{0.8 if tick == 1 else 0.2}"/>'
            )
            parts.append(_text(x(tick), bottom + 16, f"{tick:g}{_TIMES}", 'text-anchor="middle"'))
    for index, headline in enumerate(headlines):
        parts.extend(_row(headline, x, _TOP + _ROW * index + _ROW // 2))
    frame = f'width="{_WIDTH}" viewBox="0 0 {_WIDTH} {bottom + 24}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {frame} fill="{_INK}">', *parts, "</svg>\n"])


def _row(headline: Headline, x: Callable[[float], int], y: int) -> Iterator[str]:
    title, rivals, ratios = headline
    median = statistics.median(ratios)
    colour = _AHEAD if median >= 1 else _BEHIND
    yield _text(0, y + 4, title)
    yield _text(_LEFT - 12, y + 4, ", ".join(rivals), f'{_END} font-size="11"')
    yield f'<path d="M{x(min(ratios))} {y}H{x(max(ratios))}" stroke="{colour}" stroke-width="2"/>'
    yield f'<circle cx="{x(median)}" cy="{y}" r="5" fill="{colour}"/>'
    yield _text(_RIGHT + 70, y + 4, f"{median:.3g}{_TIMES}", f'{_END} font-weight="bold" fill="{colour}"')


def _text(x: int, y: int, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'
