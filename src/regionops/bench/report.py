"""Results as text."""

from collections.abc import Iterable, Sequence

from .measure import Result

HEADER = [
    "case",
    "phase",
    "ours ms",
    "floor ms",
    "x floor",
    "fastest peer",
    "its ms",
    "speed-up",
    "over stock",
    "target",
]


def figure(value: float | None, suffix: str = "") -> str:
    if value is None:
        return "-"
    return f"{value:.0f}{suffix}" if value >= 100 else f"{value:.3g}{suffix}"


def row(result: Result) -> list[str]:
    peer = result.fastest_peer
    verdict = {True: " met", False: " missed", None: ""}[result.met]
    return [
        result.case,
        result.phase,
        figure(result.ours),
        figure(result.floor),
        f"{result.ours / result.floor:.1f}",
        peer or "-",
        figure(result.peers.get(peer or "")),
        figure(result.speed_up(peer), "x"),
        figure(result.speed_up(result.stock), "x"),
        figure(result.target, "x") + verdict,
    ]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Markdown that also reads well in a terminal."""
    lines = [header, *rows]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def left_out(results: Iterable[Result]) -> list[str]:
    cases: dict[tuple[str, str], dict[str, None]] = {}
    for result in results:
        for peer, reason in result.left_out.items():
            cases.setdefault((peer, reason), {})[result.case] = None
    return [f"{peer} is left out of {', '.join(names)}: {reason}." for (peer, reason), names in cases.items()]
