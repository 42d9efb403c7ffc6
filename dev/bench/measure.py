"""Times contenders in interleaved rounds, so that all of them meet the same clocks and heat."""

import fnmatch
import gc
import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

Row = dict[str, Any]
MIB = 2**20
TURN_MS = 30  # a contender repeats until its turn lasts about this long


@dataclass(frozen=True)
class Settings:
    device: str
    only: list[str]  # patterns for the contenders' names
    rounds: int  # 0: run each contender once, for the sake of its compile cache
    errors: bool

    def wants(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self.only)


@dataclass(frozen=True)
class Contender:
    run: Callable[[], Any]
    facts: Callable[[], Row] = dict  # what else to report; found before any timing


def failure(error: Exception) -> Row:
    return {"error": " ".join(f"{type(error).__name__}: {error}".split())[:200]}


def turn_ms(run: Callable[[], Any], repeats: int, device: str) -> float:
    """The mean time of a run. The untimed first one fills the queue, which hides launch time."""
    run()
    if device == "cpu":
        began = time.perf_counter()
        for _ in range(repeats):
            run()
        return (time.perf_counter() - began) * 1e3 / repeats
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats):
        run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / repeats


def interleave(makers: Mapping[str, Callable[[], Contender]], settings: Settings) -> dict[str, Row]:
    """A row for each wanted contender. One that is missing or fails gets an error in its row."""
    rows: dict[str, Row] = {}
    runs = {}
    for name in filter(settings.wants, makers):
        try:
            contender = makers[name]()
            if settings.rounds:
                rows[name], runs[name] = contender.facts(), contender.run
            else:
                contender.run()
        except Exception as error:
            rows[name] = failure(error)
    repeats = {}
    for name, run in list(runs.items()):
        try:
            repeats[name] = max(1, round(TURN_MS / turn_ms(run, 1, settings.device)))
        except Exception as error:
            rows[name] = failure(error)
    times: dict[str, list[float]] = {name: [] for name in repeats}
    order = random.Random(0)  # nobody always follows the same neighbour
    for _ in range(settings.rounds):
        for name in order.sample(list(times), len(times)):
            times[name].append(turn_ms(runs[name], repeats[name], settings.device))
    for name, samples in times.items():
        rows[name] = {**timing(samples), **rows[name]}
    return rows


def timing(samples: list[float]) -> Row:
    if not samples:  # with no rounds
        return {}
    median = statistics.median(samples)
    return {"ms": median, "spread": (max(samples) - min(samples)) / median}


def with_extra_memory(run: Callable[[], Iterable[Tensor]], device: str) -> tuple[list[Tensor], Row]:
    """A run's results, and its peak beyond those and what was held before it."""
    results = list(run())  # compiles and tunes, which takes memory that later runs do not
    if device == "cpu":
        return results, {}
    del results
    torch.cuda.reset_peak_memory_stats()
    results = list(run())
    statistic = torch.cuda.memory_stats()
    extra = statistic["requested_bytes.all.peak"] - statistic["requested_bytes.all.current"]
    return results, {"extra_mib": extra / MIB}


def peak_memory(run: Callable[[], Any], device: str) -> Row:
    if device == "cpu":
        return {}
    torch.cuda.reset_peak_memory_stats()
    run()
    return {"peak_mib": torch.cuda.max_memory_allocated() / MIB}


def relative_error(got: Tensor, want: Tensor) -> float:
    return float((got.float() - want).norm() / want.norm())


def both_directions(
    functions: Mapping[str, Callable[..., Tensor]], inputs: list[Tensor], settings: Settings
) -> dict[str, Row]:
    """Times each function with its backward pass, and alone as NAME-forward.

    A function's output is shaped like its first input.
    """
    upstream = torch.randn_like(inputs[0])
    for tensor in inputs:
        tensor.requires_grad_()

    def both(function: Callable[..., Tensor]) -> Contender:
        return Contender(lambda: torch.autograd.grad(function(*inputs), inputs, upstream))

    def forward(function: Callable[..., Tensor]) -> Contender:
        return Contender(lambda: function(*inputs))

    makers = {name: partial(both, function) for name, function in functions.items()}
    for name, function in functions.items():
        makers[f"{name}-forward"] = partial(forward, function)
    return interleave(makers, settings)


def one_by_one(contenders: Mapping[str, Callable[[], Row]], settings: Settings) -> dict[str, Row]:
    """For contenders that cannot share the card's memory."""
    rows = {}
    for name in filter(settings.wants, contenders):
        try:
            rows[name] = contenders[name]()
        except Exception as error:
            rows[name] = failure(error)
        gc.collect()
        torch.cuda.empty_cache()
    return rows
