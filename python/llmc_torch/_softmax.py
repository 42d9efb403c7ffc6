"""Scaled masked softmax."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _abi
from ._checks import SMALLEST_FLOAT, require_float, require_mask
from ._library import Call
from ._operator import Gradients, differentiable_operator, operator

_SCHEMA = "Tensor? mask, float scale, bool causal"


def _allocate(values: Tensor, *_: Any) -> list[Tensor]:
    return [values.new_empty(values.shape)]


def _describe(
    call: Call, values: Tensor, mask: Tensor | None, scale: float, causal: bool
) -> _abi.Softmax:
    *leading, heads, queries, keys = (1, 1, *values.shape)
    batch = math.prod(leading)
    struct = _abi.Softmax(
        dtype=_abi.DTYPES[values.dtype],
        batch=batch,
        heads=heads,
        queries=queries,
        keys=keys,
        scale=scale,
        causal=causal,
    )
    if mask is not None:
        mask = mask.expand(*mask.shape[:-1], keys)
        if mask.stride(-1) != 1:
            mask = mask.contiguous()
        mask = mask.expand(values.shape).reshape(batch, heads, queries, keys)
        struct.mask = call.address(mask)
        strides = mask.stride()[:3]
        struct.mask_batch_stride, struct.mask_head_stride, struct.mask_query_stride = strides
    return struct


def _compute(outputs: Sequence[Tensor], scores: Tensor, *options: Any) -> None:
    call = Call(scores.device)
    struct = _describe(call, scores, *options)
    struct.scores = call.dense(scores, scores.dtype)
    struct.probabilities = call.address(outputs[0])
    call.run("llmc_softmax_forward", struct)


def _compute_backward(
    outputs: Sequence[Tensor], probabilities: Tensor, upstream: Tensor, *options: Any
) -> None:
    call = Call(probabilities.device)
    struct = _describe(call, probabilities, *options)
    struct.probabilities = call.dense(probabilities, probabilities.dtype)
    struct.dprobabilities = call.dense(upstream, probabilities.dtype)
    struct.dscores = call.address(outputs[0])
    call.run("llmc_softmax_backward", struct)


def _keep(
    ctx: Any, outputs: Sequence[Tensor], _scores: Tensor, mask: Tensor | None, *options: Any
) -> None:
    ctx.options = options
    ctx.save_for_backward(outputs[0], mask)


def _differentiate(ctx: Any, upstreams: Gradients) -> Gradients:
    probabilities, mask = ctx.saved_tensors
    return _backward(probabilities, upstreams[0], mask, *ctx.options)


_backward = operator(
    "softmax_backward",
    f"Tensor probabilities, Tensor upstream, {_SCHEMA}",
    _allocate,
    _compute_backward,
)
_forward = differentiable_operator(
    "softmax", f"Tensor scores, {_SCHEMA}", _allocate, _compute, _keep, _differentiate
)


def _broadcasts(shape: torch.Size, to: torch.Size) -> bool:
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(size == 1 or size == wanted for size, wanted in pairs)


def scaled_masked_softmax(
    scores: Tensor, mask: Tensor | None = None, scale: float = 1.0, causal: bool = False
) -> Tensor:
    """softmax(scale * scores) over the last axis of [..., queries, keys].

    `mask` broadcasts to the scores, and True hides. With `causal`, query i sees keys up to
    i + keys - queries. Hidden entries are exactly 0, and so is a wholly hidden row.
    """
    require_float("scores", scores)
    require_mask("mask", mask)
    if scores.dim() < 1:
        raise ValueError("scores must have at least one axis")
    if mask is not None and not _broadcasts(mask.shape, scores.shape):
        raise ValueError(
            f"a mask of shape {list(mask.shape)} does not broadcast to {list(scores.shape)}"
        )
    if abs(scale) < SMALLEST_FLOAT:
        raise ValueError("scale must not be 0 in float32")
    return _forward(scores, mask, scale, causal)[0]
