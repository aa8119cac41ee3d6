"""A dot chart of time over the bare I/O's, as SVG."""

import math

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#555555")
_LEFT, _TOP, _WIDTH, _ROW = 130, 64, 560, 34


def draw(ratios: dict[str, dict[str, float]]) -> str:
    """One row for each tree, and one dot for each verb, on a logarithmic axis."""
    values = [ratio for row in ratios.values() for ratio in row.values()]
    low, high = math.floor(math.log2(min(*values, 1))), math.ceil(math.log2(max(*values, 2)))
    bottom = _TOP + _ROW * len(ratios)

    def x(ratio: float) -> int:
        return round(_LEFT + _WIDTH * (math.log2(ratio) - low) / (high - low))

    parts = ['<text x="12" y="22" font-weight="bold">Time over that of the bare I/O (left is faster)</text>']
    for tick in (2.0**power for power in range(low, high + 1)):
        parts.append(f'<path d="M{x(tick)} {_TOP}V{bottom}" stroke="{"#333" if tick == 1 else "#ddd"}"/>')
        parts.append(f'<text x="{x(tick)}" y="{bottom + 18}" text-anchor="middle">{tick:g}</text>')
    verbs = dict(zip(next(iter(ratios.values())), _COLOURS, strict=False))
    for number, (verb, colour) in enumerate(verbs.items()):
        left = _LEFT + 90 * number
        parts.append(f'<circle cx="{left}" cy="44" r="5" fill="{colour}"/><text x="{left + 10}" y="48">{verb}</text>')
    for number, (shape, row) in enumerate(ratios.items()):
        top = _TOP + _ROW * number
        parts.append(f'<path d="M12 {top}H{_LEFT + _WIDTH}" stroke="#eee"/><text x="12" y="{top + 21}">{shape}</text>')
        for place, (verb, ratio) in enumerate(row.items()):
            parts.append(f'<circle cx="{x(ratio)}" cy="{top + 9 + 3 * place}" r="5" fill="{verbs[verb]}"/>')
    size = f'width="{_LEFT + _WIDTH + 24}" height="{bottom + 30}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
