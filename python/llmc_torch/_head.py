"""The operators behind the losses that include the projection to logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _abi, _loss, _shards
from ._library import Call
from ._loss import Loss, as_matrix, row_stride
from ._operator import Gradients, differentiable_operator, may_overwrite, operator

GRADIENTS = ("dx", "dweight", "dbias")


class Head(NamedTuple):
    """The leading arguments of both operators. A Loss follows."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype  # of the matmuls. Casting inside the operator leaves gradients unrounded
    mode: str
    filter_eps: float
    workspace_bytes: Sequence[int]  # of the forward call and the backward one; 0: the default
    counted_rows_bound: int
    portable: bool


_SCHEMA = (
    "Tensor x, Tensor weight, Tensor? bias, ScalarType dtype, str mode, float filter_eps, "
    f"SymInt[] workspace_bytes, SymInt counted_rows_bound, bool portable, {_loss.SCHEMA}"
)


def _split(arguments: Sequence[Any]) -> tuple[Head, Loss, Sequence[Any]]:
    return Head(*arguments[: len(Head._fields)]), *_loss.split(arguments[len(Head._fields) :])


def _allocate(*arguments: Any) -> list[Tensor]:
    head, loss, resumed = _split(arguments)
    # fp16 would lose small gradients before the upstream's loss scale reaches them.
    dx_is_final = not loss.group and (bool(resumed) or head.dtype != torch.float16)
    dx_dtype = head.dtype if dx_is_final and head.x.dtype == head.dtype else torch.float32
    narrow_dweight = (bool(resumed) or head.mode == "lean") and head.weight.dtype == head.dtype
    gradients = {
        "dx": (head.x.shape, dx_dtype),
        "dweight": (head.weight.shape, head.dtype if narrow_dweight else torch.float32),
        "dbias": (head.weight.shape[:1], torch.float32),
    }
    return [
        head.x.new_empty(gradients[name][0], dtype=gradients[name][1])
        if name in gradients
        else _loss.allocate_output(name, head.x, loss)
        for name in loss.outputs.split()
    ]


def _describe(
    call: Call, head: Head, outputs: dict[str, Tensor], is_backward: bool
) -> _abi.LinearLogits:
    x, weight = as_matrix(head.x, head.dtype), as_matrix(head.weight, head.dtype)
    return _abi.LinearLogits(
        dtype=_abi.DTYPES[head.dtype],
        mode=_abi.MODES[head.mode],
        vocabulary=weight.shape[0],
        width=weight.shape[1],
        x=call.address(x),
        weight=call.address(weight),
        bias=call.dense(head.bias, head.dtype),
        x_stride=row_stride(x),
        weight_stride=row_stride(weight),
        dx_dtype=_abi.DTYPES[outputs.get("dx", x).dtype],
        dweight_dtype=_abi.DTYPES[outputs.get("dweight", weight).dtype],
        filter_eps=head.filter_eps,
        workspace_limit=head.workspace_bytes[is_backward],
        counted_rows_bound=head.counted_rows_bound,
        **{name: call.address(outputs.get(name)) for name in GRADIENTS},
    )


def compute(outputs: Sequence[Tensor], *arguments: Any) -> None:
    """One library call, which fills the outputs that the loss names."""
    head, loss, resumed = _split(arguments)
    named = loss.named(outputs)
    tf32 = head.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    call = Call(head.x.device, head.portable, tf32)
    struct = _loss.describe(call, loss, head.x, named, resumed)
    logits = _describe(call, head, named, bool(resumed))
    call.run(
        "llmc_linear_cross_entropy", logits, struct, sizing="llmc_linear_cross_entropy_workspace"
    )
    if loss.group and "dx" in named:
        _shards.sum_over_ranks(named["dx"], loss.group)


def _keep(ctx: Any, outputs: Sequence[Tensor], *arguments: Any) -> None:
    head, loss, _ = _split(arguments)
    named = loss.named(outputs)
    _loss.mark_outputs(ctx, named)
    ctx.gradient_dtypes = {
        name: tensor.dtype
        for name, tensor in zip(GRADIENTS, (head.x, head.weight, head.bias), strict=True)
        if tensor is not None and tensor.requires_grad
    }
    # An exported graph's outputs were chosen when it was traced, perhaps for other gradients.
    ctx.early = [name for name in ctx.gradient_dtypes if name in named]
    ctx.late = [name for name in ctx.gradient_dtypes if name not in named]
    early = [named[name] for name in ctx.early]
    if ctx.late:
        ctx.head_options = head[3:]
        _loss.keep_for_backward(ctx, loss, *early, *head[:3], named.get("saved"))
    else:
        ctx.save_for_backward(*early)


def _scaled(gradient: Tensor, upstream: Tensor, dtype: torch.dtype, overwrite: bool) -> Tensor:
    """gradient * upstream in fp32, rounded to `dtype`, in one pass."""
    in_place = overwrite and gradient.dtype == dtype
    out = gradient.detach() if in_place else torch.empty_like(gradient, dtype=dtype)
    if not overwrite or type(upstream) is not Tensor:  # perhaps traced
        # With no dimension, the upstream would be rounded to the gradient's type.
        return torch.mul(gradient, upstream.reshape(1), out=out)
    # PyTorch's kernel for mixed types reaches a fraction of the memory's speed.
    call = Call(gradient.device)
    call.run(
        "llmc_scale_gradient",
        _abi.Scaling(
            count=gradient.numel(),
            gradient_dtype=_abi.DTYPES[gradient.dtype],
            out_dtype=_abi.DTYPES[dtype],
            gradient=call.address(gradient),
            upstream=call.dense(upstream.resolve_neg(), torch.float32),
            out=call.address(out),
        ),
    )
    return out


def _differentiate(ctx: Any, upstreams: Gradients) -> Gradients:
    gradients, overwrite = {}, may_overwrite(ctx)
    if ctx.late:
        (*early, x, weight, bias, saved), loss, ordered = _loss.kept_for_backward(ctx, upstreams)
        loss = loss._replace(outputs=" ".join(ctx.late))
        gradients = loss.named(
            _backward(x, weight, bias, *ctx.head_options, *loss, saved, *ordered)
        )
    else:
        early = ctx.saved_tensors
    for name, gradient in zip(ctx.early, early, strict=True):
        assert upstreams[0] is not None
        gradients[name] = _scaled(gradient, upstreams[0], ctx.gradient_dtypes[name], overwrite)
    return [gradients.get(name) for name in GRADIENTS]


_backward = operator(
    "linear_loss_backward", f"{_SCHEMA}, {_loss.RESUMED_SCHEMA}", _allocate, compute
)
# Backward scales the gradients that are among its outputs, and recomputes the logits for the rest.
linear_loss = differentiable_operator(
    "linear_loss", _SCHEMA, _allocate, compute, _keep, _differentiate
)
