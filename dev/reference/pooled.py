"""Judges the tables that test_gpt2cu prints for several batches of one model, together.

A few outliers carry nearly all of some trained tensors, such as the gradient of a norm's weight.
Their error on one batch is then two or three roundings, which can fall either way for autocast as
for us. So where a limit comes from autocast, both sides are root mean squares over the batches.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

CELL = re.compile(r"(\S+) ([/>]) +(\S+)")
HEADER = "error / limit"


def root_mean_square(values: list[float]) -> float:
    return math.sqrt(sum(value * value for value in values) / len(values))


@dataclass
class Measure:
    """One tensor of one run, on each batch."""

    tensor: str
    run: str
    errors: list[float] = field(default_factory=list)
    limits: list[float] = field(default_factory=list)
    departures: int = 0

    @property
    def follows_autocast(self) -> bool:
        return self.run.endswith("bf16") and self.tensor.startswith(("output.", "gradient."))

    @property
    def passes(self) -> bool:
        if self.follows_autocast:
            return root_mean_square(self.errors) <= root_mean_square(self.limits)
        return self.departures == 0


def read(tables: Iterable[str]) -> list[Measure]:
    """From the outputs of runs with --verbose."""
    measures: dict[tuple[str, str], Measure] = {}
    for table in tables:
        if HEADER not in table:
            raise ValueError(f"no table of errors in: {table}")
        header, *lines = table.split(HEADER)[1].splitlines()
        runs = re.split(r"  +", header.strip())
        for line in lines:
            if cells := CELL.findall(line):
                for run, (error, sign, limit) in zip(runs, cells, strict=True):
                    key = line.split()[0], run
                    measure = measures.setdefault(key, Measure(*key))
                    measure.errors.append(float(error))
                    measure.limits.append(float(limit))
                    measure.departures += sign == ">"
    return list(measures.values())


def describe(title: str, measures: list[Measure]) -> Iterator[str]:
    """A table of root mean squares, then a result line for each run."""
    runs = list(dict.fromkeys(measure.run for measure in measures))
    yield f"{title}, over {len(measures[0].errors)} batches"
    yield f"  {'error / limit (batches above their own)':40}" + "".join(f"{r:>24}" for r in runs)
    rows: dict[str, str] = {}
    for measure in measures:
        error, limit = root_mean_square(measure.errors), root_mean_square(measure.limits)
        cell = f"{error:.1e} {'/' if measure.passes else '>'} {limit:.1e} ({measure.departures})"
        rows[measure.tensor] = rows.get(measure.tensor, "") + f"{cell:>24}"
    yield from (f"  {tensor:40}{cells}" for tensor, cells in rows.items())
    for run in runs:
        failed = [m.tensor for m in measures if m.run == run and not m.passes]
        yield f"FAIL {title}, {run}: {', '.join(failed)}" if failed else f"ok {title}, {run}"
