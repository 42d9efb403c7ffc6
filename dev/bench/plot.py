#!/usr/bin/env python3
"""Draws a benchmark: plot.py RESULTS.jsonl OUT.svg [head | loss]

head, the default, is time against memory, and loss is the training loss against seconds.
"""

import math
import sys
from collections.abc import Iterator
from pathlib import Path

from report import Row, read

SERIES = {  # label, colour, and whether the mark is filled
    "llmc": ("llmc", "#0969da", True),
    "llmc-1024mib": ("llmc in 1 GiB", "#1a7f37", True),
    "llmc-128mib": ("llmc in 128 MiB", "#1a7f37", False),
    "compile": ("torch.compile", "#cf222e", True),
    "liger": ("Liger", "#9a6700", False),
    "liger-fp32": ("Liger, fp32 sums", "#9a6700", True),
    "quack": ("Quack", "#8250df", True),
    "cce": ("CCE", "#57606a", False),
    "cce-exact": ("CCE, exact", "#57606a", True),
}
LEFT, TOP, GAP, BOTTOM = 58, 82, 22, 46
WIDTH, HEIGHT = 190, 200  # of a panel
LEGEND_PANELS = 4  # the legend is as wide as this many
LEAST_MIB, MAX_MIB = 0.5, 32768
MEMORY_TICKS = (1, 16, 256, 4096)
CURVES = {  # label and colour
    "llmc-fast-fp8": ("llmc, recipe fast, FP8", "#8250df"),
    "llmc-fast": ("llmc, recipe fast", "#1a7f37"),
    "llmc-muon": ("llmc, Muon", "#0969da"),
    "llmc-adamw": ("llmc, AdamW", "#9a6700"),
    "compile": ("PyTorch, Muon", "#cf222e"),
}


def text(x: float, y: float, content: str, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"{more}>{content}</text>'


def canvas(width: int, height: int, title: str) -> Iterator[str]:
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'height="{height}" font-family="sans-serif" font-size="12" fill="#1f2328">'
    )
    yield f"<title>{title}</title>"
    yield f'<rect width="{width}" height="{height}" fill="#fff"/>'


def mark(x: float, y: float, name: str) -> str:
    _, colour, filled = SERIES[name]
    paint = f'stroke="{colour}" stroke-width="2" fill="{colour if filled else "#fff"}"'
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" {paint}/>'


def points(rows: dict[str, Row]) -> dict[str, tuple[float, float]]:
    """Each contender's MiB, and its time over the floor's."""
    if "ms" not in rows.get("floor", {}):
        return {}
    drawn = [name for name in SERIES if "extra_mib" in rows.get(name, {})]
    return {
        name: (rows[name]["extra_mib"], rows[name]["ms"] / rows["floor"]["ms"]) for name in drawn
    }


def panel(at: int, shape: str, marks: dict[str, tuple[float, float]], most: int) -> Iterator[str]:
    left = LEFT + at * (WIDTH + GAP)

    def x_of(mib: float) -> float:
        return left + WIDTH * math.log(max(mib, LEAST_MIB) / LEAST_MIB, MAX_MIB / LEAST_MIB)

    def y_of(ratio: float) -> float:
        return TOP + HEIGHT * (1 - ratio / most)

    yield text(left + WIDTH / 2, TOP - 10, shape, more=' font-weight="bold"')
    for ratio in range(most + 1):
        stroke = '"#57606a" stroke-dasharray="4 3"' if ratio == 1 else '"#d8dee4"'
        yield f'<path d="M{left} {y_of(ratio):.1f}h{WIDTH}" stroke={stroke}/>'
        if at == 0:
            yield text(left - 8, y_of(ratio) + 4, f"{ratio}&#215;", "end")
    for tick in MEMORY_TICKS:
        yield f'<path d="M{x_of(tick):.1f} {TOP}v{HEIGHT + 4}" stroke="#d8dee4"/>'
        yield text(x_of(tick), TOP + HEIGHT + 17, str(tick))
    for name, (mib, time) in reversed(marks.items()):
        yield mark(x_of(mib), y_of(time), name)


def legend(names: list[str], y: int) -> Iterator[str]:
    for at, name in enumerate(names):
        x = LEFT + 5 + 165 * at
        yield mark(x, y, name) + text(x + 10, y + 4, SERIES[name][0], "start")


def draw(shapes: dict[str, dict[str, tuple[float, float]]]) -> Iterator[str]:
    width, height = LEFT + max(len(shapes), LEGEND_PANELS) * (WIDTH + GAP), TOP + HEIGHT + BOTTOM
    most = math.ceil(max(ratio for marks in shapes.values() for _, ratio in marks.values()) + 0.2)
    title = "Linear cross-entropy, forward and backward: time against memory"
    yield from canvas(width, height, title)
    drawn = [name for name in SERIES if any(name in marks for marks in shapes.values())]
    yield from legend([name for name in drawn if name.startswith("llmc")], 16)
    yield from legend([name for name in drawn if not name.startswith("llmc")], 38)
    for at, (shape, marks) in enumerate(shapes.items()):
        yield from panel(at, shape, marks, most)
    yield text(width / 2, height - 8, "MiB beyond the inputs and their gradients (log scale)")
    turned = ' transform="rotate(-90)"'
    yield text(-TOP - HEIGHT / 2, 20, "time over the three bare GEMMs", more=turned)
    yield "</svg>\n"


def draw_losses(rows: dict[str, Row]) -> Iterator[str]:
    """The scale leaves out the steep start."""
    width, height, top = 520, 260, 14
    rows = {name: rows[name] for name in CURVES if "curve" in rows.get(name, {})}
    least = math.floor(2 * min(loss for row in rows.values() for _, loss in row["curve"])) / 2
    seconds = 10 * math.ceil(max(row["ms"] for row in rows.values()) / 1e4)
    yield from canvas(LEFT + width + 30, top + height + BOTTOM, "Training loss against seconds")
    for tick in range(6):
        y = top + height * (1 - tick / 5)
        yield f'<path d="M{LEFT} {y:.0f}h{width}" stroke="#d8dee4"/>'
        yield text(LEFT - 8, y + 4, f"{least + tick / 2:g}", "end")
    for tick in range(0, seconds + 1, 10 * math.ceil(seconds / 120)):
        yield text(LEFT + width * tick / seconds, top + height + 17, str(tick))
    for at, (name, row) in enumerate(rows.items()):
        label, colour = CURVES[name]
        line = " ".join(
            f"{width * x / seconds:.1f},{height * (1 - (loss - least) / 2.5):.1f}"
            for x, loss in row["curve"]
        )
        yield f'<svg x="{LEFT}" y="{top}" width="{width}" height="{height}">'
        yield f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/></svg>'
        label += f": validation loss {row['val_loss']:.3f} in {row['ms'] / 1e3:.1f} s"
        yield text(LEFT + width, top + 17 + 16 * at, label, "end", f' fill="{colour}"')
    yield text(LEFT + width / 2, top + height + BOTTOM - 8, "seconds in training steps")
    yield text(-top - height / 2, 20, "training loss", more=' transform="rotate(-90)"')
    yield "</svg>\n"


def main() -> None:
    if len(sys.argv) < 3 or sys.argv[3:] not in ([], ["head"], ["loss"]):
        sys.exit(__doc__)
    results = read(Path(sys.argv[1]))
    if sys.argv[3:] == ["loss"]:
        cases = [rows for (bench, _), rows in results.items() if bench == "loss"]
        if not cases or not any("curve" in row for row in cases[0].values()):
            sys.exit(f"{sys.argv[1]} has no results of the loss benchmark")
        Path(sys.argv[2]).write_text("\n".join(draw_losses(cases[0])))
        return
    shapes = {shape: points(rows) for (bench, shape), rows in results.items() if bench == "head"}
    shapes = {shape: marks for shape, marks in shapes.items() if marks}
    if not shapes:
        sys.exit(f"{sys.argv[1]} has no head results from a GPU that include the floor")
    Path(sys.argv[2]).write_text("\n".join(draw(shapes)))


if __name__ == "__main__":
    main()
