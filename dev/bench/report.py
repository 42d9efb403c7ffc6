#!/usr/bin/env python3
"""Prints benchmark results as a table, with each target's verdict: report.py RESULTS.jsonl"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

Row = dict[str, Any]
Results = dict[tuple[str, str], dict[str, Row]]  # by benchmark and shape, then by contender

BASELINES = {
    "head": "floor",
    "filter": "floor",
    "held": "llmc",
    "attention": "cudnn",
    "softmax": "compile",
    "step": "compile",
    "loss": "compile",
    "transfer": "llmc-fast",
    "lora": "peft-compile",
    "offload": "llmc",
    "patch": "unpatched",
}
# llm.c's step with cuDNN and its best flags, at commit f1e2ace on an H100 80GB HBM3.
LLM_C_MS = {"gpt2": 116, "gpt2-1.5b": 328, "gpt2-b4": 11.3}


class Target(NamedTuple):
    """`speed` is a floor on against's time over the contender's, and `tokens_per_s` on that field.
    Any other measure is a ceiling: on the contender's time over against's for `time`, and else on
    that field of its row, over against's if there is one."""

    bench: str
    contender: str
    measure: str
    limit: float | dict[str, float]  # for every shape, or by shape
    against: str = ""


HEAD_PEERS = ("compile", "liger", "liger-fp32", "cce", "cce-exact", "quack")
HEAD_SHAPES = ("gpt2", "qwen0.5b", "llama1b", "gemma2b", "ragged")
HEAD_ROWS = ("", "-1024mib", "-128mib", "-smoothing", "-entropy", "-portable")
TARGETS = [
    Target("head", "llmc", "time", 1.06, "floor"),
    *(Target("head", "llmc", "speed", 1, peer) for peer in HEAD_PEERS),
    # Gemma's fp32 weight gradient alone exceeds 1 GiB, so it takes a fourth matmul.
    Target(
        "head",
        "llmc-1024mib",
        "time",
        dict.fromkeys(HEAD_SHAPES, 1.15) | {"gemma2b": 1.45},
        "floor",
    ),
    Target("head", "llmc-1024mib", "extra_mib", 1024),
    Target("head", "llmc-128mib", "time", 1.50, "floor"),
    Target("head", "llmc-128mib", "extra_mib", 128),
    Target("head", "llmc-smoothing", "time", 1.10, "floor"),
    Target("head", "llmc-entropy", "time", 1.55, "floor"),
    Target(
        "head",
        "llmc-portable",
        "time",
        dict.fromkeys(HEAD_SHAPES, 1.25) | {"gpt2": 1.3, "qwen0.5b": 1.3},
        "floor",
    ),
    Target("head", "llmc-loss-only", "time", 0.40, "floor"),
    Target("head", "llmc-loss-only", "extra_mib", 128),
    Target("head", "llmc-half-ignored", "time", 0.6, "llmc"),
    *(
        Target("head", f"llmc{row}", f"{of}_error", 4e-3)
        for row in HEAD_ROWS
        for of in ("dx", "dw")
    ),
    Target(
        "attention",
        "llmc",
        "speed",
        {"gpt2": 1.25, "llama1b": 1.17, "llama8b": 1.08, "gemma1b": 1},
        "cudnn",
    ),
    Target("attention", "llmc-portable", "speed", 0.85, "flash2"),
    Target("softmax", "llmc", "speed", 1.4, "compile"),
    Target("held", "llmc-held", "time", 1.2, "llmc"),  # 116 SMs of 132 alone would be 1.14
    Target("step", "llmc", "speed", {"gpt2": 1.196, "gpt2-1.5b": 1.12, "gpt2-b4": 1}, "llm.c"),
    Target(
        "step", "llmc", "speed", {"qwen0.5b": 1.304, "llama1b": 1.191, "gemma1b": 1.2}, "compile"
    ),
    Target("step", "llmc-fp8", "speed", {"gpt2": 1.415, "gpt2-1.5b": 1.562}, "llm.c"),
    Target("step", "llmc-fp8", "speed", {"qwen0.5b": 1.69, "llama1b": 1.624}, "compile"),
    Target("step", "llmc", "peak_mib", {"gpt2": 22454}),
    Target("step", "llmc-r1", "peak_mib", 18230),
    Target("step", "llmc-r2", "peak_mib", 16118),
    Target("step", "llmc-r3", "peak_mib", 6062),
    Target("loss", "llmc-muon", "val_loss", 1.62),
    Target("loss", "llmc-muon", "time", 0.59, "compile"),
    Target("loss", "llmc-muon", "time", 1.04, "llmc-adamw"),
    Target("loss", "llmc-fast", "val_loss", 1.593),
    Target("loss", "llmc-fast", "time", 0.44, "compile"),
    *(
        Target("transfer", "llmc-fast", "val_loss", 1, f"llmc-adamw-{rate}")
        for rate in ("5e-4", "1e-3", "2e-3")
    ),
    Target("lora", "llmc", "speed", 1.2, "peft-compile"),
    Target("lora", "llmc", "peak_mib", 1, "peft-compile"),
    Target("lora", "llmc-nf4", "time", 1.15, "llmc"),
    Target("lora", "llmc-nf4-r3", "peak_mib", 9000),
    Target("offload", "llmc", "tokens_per_s", 10000),
]


def read(path: Path) -> Results:
    """A later line replaces an earlier one for the same contender."""
    results: Results = {}
    for row in map(json.loads, path.read_text().splitlines()):
        if "bench" in row:
            case = results.setdefault((row.pop("bench"), row.pop("shape")), {})
            case[row.pop("contender")] = row
    return results


def number(value: float) -> str:
    if value >= 1000:
        return f"{value:.0f}"
    return f"{value:.1e}" if 0 < value < 0.01 else f"{value:.4g}"


def table(bench: str, shape: str, rows: dict[str, Row]) -> Iterator[str]:
    baseline = BASELINES[bench]
    keys = dict.fromkeys(key for row in rows.values() for key in row)
    fields = [key for key in keys if key not in ("error", "curve")]
    yield f"{bench + ' ' + shape:30}{'/ ' + baseline:>12}" + "".join(f"{f:>15}" for f in fields)
    for name, row in rows.items():
        if "error" in row:
            yield f"  {name:28}{row['error']}"
            continue
        base = rows.get(baseline + "-forward" * name.endswith("-forward"), {})
        ratio = f"{row['ms'] / base['ms']:.3f}" if "ms" in base else ""
        cells = "".join(f"{number(row[field]) if field in row else '':>15}" for field in fields)
        yield f"  {name:28}{ratio:>12}{cells}".rstrip()


def measured(target: Target, shape: str, rows: dict[str, Row]) -> float | None:
    row = rows.get(target.contender, {})
    if not target.against:
        return row.get(target.measure)
    if target.measure not in ("speed", "time"):
        own, theirs = row.get(target.measure), rows.get(target.against, {}).get(target.measure)
        return float(own / theirs) if own and theirs else None
    stated = target.against == "llm.c"
    other = LLM_C_MS[shape] if stated else rows.get(target.against, {}).get("ms")
    if other is None or "ms" not in row:
        return None
    return float(other / row["ms"] if target.measure == "speed" else row["ms"] / other)


def verdict(target: Target, results: Results) -> str | None:
    """One line for all the shapes on which the target was measured."""
    at_least = target.measure in ("speed", "tokens_per_s")
    cells, all_met = [], True
    for (bench, shape), rows in results.items():
        limit = target.limit.get(shape) if isinstance(target.limit, dict) else target.limit
        if bench != target.bench or limit is None or shape == "tiny":
            continue
        value = measured(target, shape, rows)
        if value is not None:
            met = value >= limit if at_least else value <= limit
            all_met &= met
            sign = (">=" if met else "<") if at_least else ("<=" if met else ">")
            cells.append(f"{shape} {number(value)} {sign} {limit:g}")
    against = f" / {target.against}" if target.against else ""
    title = f"{target.bench} {target.contender} {target.measure}{against}"
    return f"{'met' if all_met else 'MISSED':7}{title}: {', '.join(cells)}" if cells else None


def show(results: Results) -> None:
    for (bench, shape), rows in results.items():
        print(*table(bench, shape, rows), sep="\n")
    verdicts = [verdict(target, results) for target in TARGETS]
    print("", *filter(None, verdicts), sep="\n")
    print(f"{verdicts.count(None)} of {len(TARGETS)} targets were not measured")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    show(read(Path(sys.argv[1])))
