"""Scaled masked softmax."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _abi
from ._checks import SMALLEST_FLOAT, require_float, require_mask, require_shape
from ._library import Call
from ._operator import Gradients, differentiable_operator, operator

_SCHEMA = "Tensor? mask, float scale, bool causal"


def _allocate(values: Tensor, offset: Tensor | None, *_: Any) -> list[Tensor]:
    """A result for each entry, and with an offset, one for each row."""
    rows = (0,) if offset is None else values.shape[:-1]
    return [values.new_empty(values.shape), values.new_empty(rows, dtype=torch.float32)]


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


def _compute(
    outputs: Sequence[Tensor], scores: Tensor, offset: Tensor | None, *options: Any
) -> None:
    probabilities, offset_probabilities = outputs
    call = Call(scores.device)
    struct = _describe(call, scores, *options)
    struct.scores = call.dense(scores, scores.dtype)
    struct.probabilities = call.address(probabilities)
    if offset is not None and scores.numel():
        struct.offset = call.dense(offset, torch.float32)
        struct.offset_probabilities = call.address(offset_probabilities)
    else:
        offset_probabilities.fill_(1)  # of rows with no keys, if there are any
    call.run("llmc_softmax_forward", struct)


def _compute_backward(
    outputs: Sequence[Tensor],
    probabilities: Tensor,
    offset_probabilities: Tensor | None,
    upstream: Tensor,
    *options: Any,
) -> None:
    dscores, doffset = outputs
    call = Call(probabilities.device)
    struct = _describe(call, probabilities, *options)
    struct.probabilities = call.dense(probabilities, probabilities.dtype)
    struct.dprobabilities = call.dense(upstream, probabilities.dtype)
    struct.dscores = call.address(dscores)
    if offset_probabilities is not None and probabilities.numel():
        struct.offset_probabilities = call.dense(offset_probabilities, torch.float32)
        struct.doffset = call.address(doffset)
    else:
        doffset.zero_()
    call.run("llmc_softmax_backward", struct)


def _keep(ctx: Any, outputs: Sequence[Tensor], *arguments: Any) -> None:
    _, offset, mask, *ctx.options = arguments
    ctx.mark_non_differentiable(outputs[1])
    ctx.save_for_backward(outputs[0], None if offset is None else outputs[1], mask)


def _differentiate(ctx: Any, upstreams: Gradients) -> Gradients:
    probabilities, offset_probabilities, mask = ctx.saved_tensors
    dscores, doffset = _backward(
        probabilities, offset_probabilities, upstreams[0], mask, *ctx.options
    )
    if offset_probabilities is None:
        return [dscores]
    by_row = doffset[None, None]  # [..., heads, queries], whatever axes the scores lack
    return dscores, by_row.sum([axis for axis in range(by_row.dim()) if axis != by_row.dim() - 2])


_backward = operator(
    "softmax_backward",
    f"Tensor probabilities, Tensor? offset_probabilities, Tensor upstream, {_SCHEMA}",
    _allocate,
    _compute_backward,
)
_forward = differentiable_operator(
    "softmax",
    f"Tensor scores, Tensor? offset, {_SCHEMA}",
    _allocate,
    _compute,
    _keep,
    _differentiate,
)


def _broadcasts(shape: torch.Size, to: torch.Size) -> bool:
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(size == 1 or size == wanted for size, wanted in pairs)


def scaled_masked_softmax(
    scores: Tensor,
    mask: Tensor | None = None,
    scale: float = 1.0,
    causal: bool = False,
    offset: Tensor | None = None,
) -> Tensor:
    """softmax(scale * scores) over the last axis of [..., queries, keys].

    `mask` broadcasts to the scores, and True hides. With `causal`, query i sees keys up to
    i + keys - queries. Hidden entries are exactly 0, and so is a wholly hidden row.

    `offset` is Megatron's `softmax_offset`, or attention sink: for scores [..., heads, queries,
    keys], one more logit in each of a head's rows, unscaled. It is [heads], and gets a gradient.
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
    if offset is not None:
        require_float("offset", offset)
        require_shape("offset", offset, scores.shape[-3:-2] or (1,))
        offset = offset.float()
    return _forward(scores, offset, mask, scale, causal)[0]
