"""Causal attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _abi
from ._checks import matmul_dtype, require_mask, require_positive, require_shape
from ._library import Call
from ._operator import Gradients, differentiable_operator, operator

_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? key_mask, Tensor? document_starts, float? scale, "
    "int? window, bool portable"
)


def _heads(call: Call, tensor: Tensor) -> _abi.Heads:
    if tensor.stride(3) != 1 or 0 in tensor.stride():
        tensor = tensor.contiguous()
    strides = (0, 0, 0) if tensor.is_contiguous() else tensor.stride()[:3]
    return _abi.Heads(call.address(tensor), *strides)


def _run(function: str, arguments: Sequence[Any], log_sum_exp: Tensor, **heads: Tensor) -> None:
    q, k, v, key_mask, document_starts, scale, window, portable = arguments
    call = Call(q.device, portable)
    struct = _abi.Attention(
        dtype=_abi.DTYPES[q.dtype],
        batch=q.shape[0],
        query_length=q.shape[1],
        key_length=k.shape[1],
        heads=q.shape[2],
        kv_heads=k.shape[2],
        head_size=q.shape[3],
        scale=scale or 0,
        window=window or 0,
        forward_only="dout" not in heads,
        key_mask=None if key_mask is None else call.address(key_mask.contiguous()),
        document_starts=call.dense(document_starts, torch.int32),
        log_sum_exp=call.dense(log_sum_exp, torch.float32),
        **{name: _heads(call, tensor) for name, tensor in dict(heads, q=q, k=k, v=v).items()},
    )
    call.run(function, struct, sizing="llmc_attention_workspace")


def _allocate(q: Tensor, *_: Any) -> list[Tensor]:
    batch, length, heads = q.shape[:3]
    return [q.new_empty(q.shape), q.new_empty((batch, heads, length), dtype=torch.float32)]


def _compute(outputs: Sequence[Tensor], *arguments: Any) -> None:
    _run("llmc_attention_forward", arguments, outputs[1], out=outputs[0])


def _allocate_backward(*arguments: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in arguments[:3]]


def _compute_backward(outputs: Sequence[Tensor], *arguments: Any) -> None:
    *inputs, out, log_sum_exp, dout = arguments
    dq, dk, dv = outputs
    _run("llmc_attention_backward", inputs, log_sum_exp, out=out, dout=dout, dq=dq, dk=dk, dv=dv)


def _keep(ctx: Any, outputs: Sequence[Tensor], *arguments: Any) -> None:
    ctx.options = arguments[5:]
    ctx.mark_non_differentiable(outputs[1])
    ctx.save_for_backward(*arguments[:5], *outputs)


def _differentiate(ctx: Any, upstreams: Gradients) -> Gradients:
    *inputs, out, log_sum_exp = ctx.saved_tensors
    return _backward(*inputs, *ctx.options, out, log_sum_exp, upstreams[0])


_backward = operator(
    "attention_backward",
    f"{_SCHEMA}, Tensor out, Tensor log_sum_exp, Tensor dout",
    _allocate_backward,
    _compute_backward,
)
_forward = differentiable_operator("attention", _SCHEMA, _allocate, _compute, _keep, _differentiate)


def _check(q: Tensor, k: Tensor, v: Tensor) -> None:
    fits = q.dim() == 4 and k.dim() == 4 and k.shape == v.shape
    if not fits or q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3] or 0 in k.shape[1:3]:
        raise ValueError(
            "q must be [batch, queries, heads, head size], and k and v both [batch, keys, "
            f"KV heads, head size], not {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )


def _document_starts(document_ids: Tensor, queries: int) -> Tensor:
    """For each query, the first key of its run of equal ids."""
    at = torch.arange(document_ids.shape[1], dtype=torch.int32, device=document_ids.device)
    begins = document_ids != document_ids.roll(1, 1)
    return (at * begins).cummax(1).values[:, -queries:]


def causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    document_ids: Tensor | None = None,
    window: int | None = None,
    portable: bool = False,
) -> Tensor:
    """Causal attention on [batch, length, heads, head size], in memory linear in the length.

    `k` and `v` may have fewer heads than `q`, and more tokens: the queries are then the last ones.
    `key_mask` and `document_ids` are [batch, keys]. True hides a key, and a query sees only its
    own run of equal ids. With `window`, it sees at most that many keys, its own included. A query
    that sees no key gives zeros.
    """
    _check(q, k, v)
    require_mask("key_mask", key_mask)
    require_shape("key_mask", key_mask, k.shape[:2])
    require_shape("document_ids", document_ids, k.shape[:2])
    require_positive("scale", scale)
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1, or None for no limit, not {window}")
    dtype = matmul_dtype(q=q, k=k, v=v)
    starts = None if document_ids is None else _document_starts(document_ids, q.shape[1])
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    return _forward(q, k, v, key_mask, starts, scale, window, portable)[0]
