"""Scaled causal softmax: forward and backward, and with "-forward" the forward pass alone."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

import llmc_torch
from measure import Row, Settings, both_directions

SHAPES = {"t1024": (192, 1024), "t4096": (32, 4096), "tiny": (2, 32)}  # matrices, length
SCALE = 0.125


def torch_softmax(scores: Tensor) -> Tensor:
    at = torch.arange(scores.shape[-1], device=scores.device)
    hidden = at[None] > at[:, None]
    return (scores.float() * SCALE).masked_fill(hidden, -torch.inf).softmax(-1).to(scores.dtype)


@functools.cache
def compiled() -> Callable[[Tensor], Tensor]:
    return torch.compile(torch_softmax, dynamic=False, fullgraph=True)


def run(shape: str, settings: Settings) -> dict[str, Row]:
    count, length = SHAPES[shape]
    scores = torch.randn(count, length, length, device=settings.device, dtype=torch.bfloat16)
    functions: dict[str, Callable[..., Tensor]] = {
        "compile": lambda scores: compiled()(scores),
        "eager": torch_softmax,
        "llmc": functools.partial(llmc_torch.scaled_masked_softmax, scale=SCALE, causal=True),
    }
    return both_directions(functions, [scores], settings)
