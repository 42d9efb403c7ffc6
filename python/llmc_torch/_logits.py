"""Cross-entropy from logits that the caller holds."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _abi, _loss, _shards
from ._checks import require_float, require_labels
from ._library import Call
from ._loss import Loss, as_matrix, row_stride
from ._operator import Gradients, allow_overwrite, differentiable_operator, may_overwrite, operator

_OPTIONS = f"bool probabilities, {_loss.SCHEMA}"
_SCHEMA = f"Tensor logits, {_OPTIONS}"


def _allocate(logits: Tensor, _probabilities: bool, *rest: Any) -> list[Tensor]:
    loss, resumed = _loss.split(rest)
    if resumed:
        return [logits.new_empty(logits.shape)]
    return [_loss.allocate_output(name, logits, loss) for name in loss.outputs.split()]


def _compute(outputs: Sequence[Tensor], logits: Tensor, probabilities: bool, *rest: Any) -> None:
    loss, resumed = _loss.split(rest)
    call = Call(logits.device)
    matrix = as_matrix(logits, logits.dtype)
    stored = _abi.StoredLogits(
        dtype=_abi.DTYPES[logits.dtype],
        vocabulary=matrix.shape[1],
        logits=call.address(matrix),
        logits_stride=row_stride(matrix),
        probabilities=probabilities,
    )
    if loss.target.is_floating_point():
        soft_labels = as_matrix(loss.target, torch.float32)
        stored.soft_labels = call.address(soft_labels)
        stored.soft_labels_stride = row_stride(soft_labels)
    if resumed:
        stored.dlogits = call.address(outputs[0])
    struct = _loss.describe(call, loss, logits, {} if resumed else loss.named(outputs), resumed)
    call.run("llmc_cross_entropy", stored, struct, sizing="llmc_cross_entropy_workspace")


def _keep(
    ctx: Any, outputs: Sequence[Tensor], logits: Tensor, probabilities: bool, *rest: Any
) -> None:
    loss = Loss(*rest)
    named = loss.named(outputs)
    ctx.probabilities = probabilities
    _loss.mark_outputs(ctx, named)
    _loss.keep_for_backward(ctx, loss, logits, named.get("saved"))


def _differentiate(ctx: Any, upstreams: Gradients) -> Gradients:
    (logits, saved), loss, upstreams = _loss.kept_for_backward(ctx, upstreams)
    arguments = (logits, ctx.probabilities, *loss, saved, *upstreams)
    if not (logits.is_contiguous() and may_overwrite(ctx)):
        return _backward(*arguments)
    _backward_in_place(*arguments)  # any other reader of the logits now gets an error
    return [logits.detach()]


@torch.library.custom_op(
    "llmc::logits_loss_backward_",
    mutates_args=["logits"],
    schema=f"(Tensor(a!) logits, {_OPTIONS}, {_loss.RESUMED_SCHEMA}) -> ()",
)
def _backward_in_place(logits: Tensor, *rest: Any) -> None:
    _compute([logits], logits, *rest)


_backward = operator(
    "logits_loss_backward", f"{_SCHEMA}, {_loss.RESUMED_SCHEMA}", _allocate, _compute
)
_forward = differentiable_operator(
    "logits_loss", _SCHEMA, _allocate, _compute, _keep, _differentiate
)


def _classes_last(logits: Tensor, target: Tensor, axis: int | None) -> tuple[Tensor, Tensor]:
    require_float("logits", logits)
    if axis is None:
        axis = 1 if logits.dim() > 1 else 0
    if not -logits.dim() <= axis < logits.dim():
        raise ValueError(f"logits of shape {list(logits.shape)} have no axis {axis}")
    moved = logits.movedim(axis, -1)
    if target.is_floating_point() and target.shape == logits.shape:
        return moved, target.movedim(axis, -1)
    if target.shape != moved.shape[:-1]:
        raise ValueError(
            f"for logits of shape {list(logits.shape)} with classes on axis={axis}, target must "
            f"be class indices of shape {list(moved.shape[:-1])} or probabilities shaped like the "
            f"logits, not {target.dtype} of shape {list(target.shape)}"
        )
    require_labels(target)
    return moved, target


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    token_weight: Tensor | None = None,
    token_scaling: bool = False,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    axis: int | None = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    temperature: float = 1.0,
    shift: int = 0,
    probabilities: bool = False,
    inplace_backward: bool = False,
    process_group: "dist.ProcessGroup | None" = None,
    shard_sizes: Sequence[int] | None = None,
    return_lse: bool = False,
    return_predicted: bool = False,
    return_accuracy: bool = False,
) -> Any:
    """torch.nn.functional.cross_entropy in float32 arithmetic, with no copy of the logits.

    Classes lie on `axis`, which is 1 by default as in torch; pass -1 for [batch, length, classes].
    Returns the loss, or a LossOutput with any `return_` option. docs/pytorch.md has every option.
    """
    logits, target = _classes_last(logits, target, axis)
    names = _loss.output_names(return_lse, return_predicted, return_accuracy)
    if _loss.wants_gradient(logits):
        names.append("saved")
    group, sizes = _shards.identify(process_group, shard_sizes, logits.shape[-1], logits)
    loss = Loss(
        target=target,
        class_weight=weight,
        token_weight=token_weight,
        token_scaling=token_scaling,
        outputs=" ".join(names),
        reduction=reduction,
        ignore_index=ignore_index,
        shift=int(shift),
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
        temperature=temperature,
        group=group,
        shard_sizes=sizes,
    )
    loss.check(logits.shape[:-1], logits.shape[-1])
    outputs = loss.named(_forward(logits, probabilities, *loss))
    if inplace_backward:
        outputs["loss"] = allow_overwrite(outputs["loss"])
    return _loss.result_of(outputs)
