"""Losses from hidden states and the head's weight, with the logits never held whole."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _abi, _loss, _shards
from ._checks import matmul_dtype, require_labels, require_shape
from ._head import GRADIENTS, Head, linear_loss
from ._loss import Loss, wants_gradient
from ._operator import allow_overwrite

_MIB = 2**20
# With smaller chunks, sweeping the weight's gradient for each costs more than a fourth matmul.
_FUSED_ROWS = 1024


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> None:
    if x.dim() < 1 or weight.dim() != 2 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            "x must be [..., width] and weight [vocabulary, width], "
            f"not {list(x.shape)} and {list(weight.shape)}"
        )
    require_shape("bias", bias, weight.shape[:1])
    require_shape("target", target, x.shape[:-1])
    require_labels(target)


def _plan(
    x: Tensor, weight: Tensor, loss: Loss, mode: str | None, workspace_mib: float | None
) -> tuple[str, int]:
    """The mode and the library's workspace limit. Every rank of a group finds the same."""
    if mode is not None and mode not in _abi.MODES:
        raise ValueError(f"mode must be 'fused', 'lean' or None, not {mode!r}")
    if workspace_mib is None:
        return mode or "fused", 0
    if not 0 < workspace_mib < 2**40:
        raise ValueError(f"workspace_mib must be above 0 and finite, not {workspace_mib}")
    limit = math.ceil(workspace_mib * _MIB)
    if mode is not None:
        return mode, limit
    columns = max(loss.shard_sizes) if loss.shard_sizes else weight.shape[0]
    needs_sum = wants_gradient(weight) and weight.dtype != torch.float32
    left = limit - (4 * columns * weight.shape[1] if needs_sum else 0)
    chunk = min(loss.target.numel(), _FUSED_ROWS) * columns * x.element_size()
    return ("fused", left) if left >= chunk else ("lean", limit)


def _run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    loss: Loss,
    mode: str | None,
    filter_eps: float | None,
    workspace_mib: float | None,
    counted_rows_bound: int | None,
    portable: bool,
) -> dict[str, Tensor]:
    loss.check(x.shape[:-1], weight.shape[0])
    dtype = matmul_dtype(x=x, weight=weight, bias=bias)
    mode, limit = _plan(x, weight, loss, mode, workspace_mib)
    bound = counted_rows_bound or 0
    head = Head(x, weight, bias, dtype, mode, filter_eps or 0.0, limit, bound, portable)
    wanted = [
        GRADIENTS[at] for at, tensor in enumerate((x, weight, bias)) if wants_gradient(tensor)
    ]
    # Gradients can be made now when their only upstream is one number.
    per_token = (
        loss.reduction == "none" or "log_sum_exp" in loss.outputs or "entropy" in loss.outputs
    )
    now = mode == "fused" and not per_token
    if wanted:
        loss = loss._replace(outputs=" ".join([loss.outputs, *(wanted if now else ["saved"])]))
    outputs = loss.named(linear_loss(*head, *loss))
    if now:
        outputs["loss"] = allow_overwrite(outputs["loss"])  # so that they are scaled in place
    return outputs


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    class_weight: Tensor | None = None,
    token_weight: Tensor | None = None,
    token_scaling: bool = False,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    temperature: float = 1.0,
    shift: int = 0,
    filter_eps: float | None = None,
    workspace_mib: float | None = None,
    process_group: "dist.ProcessGroup | None" = None,
    shard_sizes: Sequence[int] | None = None,
    mode: str | None = None,
    counted_rows_bound: int | None = None,
    portable: bool = False,
    return_lse: bool = False,
    return_predicted: bool = False,
    return_accuracy: bool = False,
    return_entropy: bool = False,
) -> Any:
    """The float32 cross-entropy of the logits `x @ weight.T + bias`.

    `x` is [..., width], `weight` [vocabulary, width], and `target` [...] holds class indices.
    Returns the loss, or a named tuple with any `return_` option. docs/pytorch.md has every option.
    """
    _check(x, weight, bias, target)
    names = _loss.output_names(return_lse, return_predicted, return_accuracy)
    if return_entropy:
        names.append("entropy")
    group, sizes = _shards.identify(process_group, shard_sizes, weight.shape[0], x)
    loss = Loss(
        target=target,
        class_weight=class_weight,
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
    return _loss.result_of(
        _run(x, weight, bias, loss, mode, filter_eps, workspace_mib, counted_rows_bound, portable)
    )


def linear_logprobs_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    temperature: float = 1.0,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    softcap: float | None = None,
    shift: int = 0,
    workspace_mib: float | None = None,
    process_group: "dist.ProcessGroup | None" = None,
    shard_sizes: Sequence[int] | None = None,
    mode: str | None = None,
    counted_rows_bound: int | None = None,
    portable: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each token's log-probability of its target, and the entropy of its distribution.

    Both are float32, shaped like `target`, differentiable, and 0 for an ignored token.
    """
    _check(x, weight, bias, target)
    group, sizes = _shards.identify(process_group, shard_sizes, weight.shape[0], x)
    loss = Loss(
        target=target,
        outputs="log_probability entropy",
        reduction="none",
        ignore_index=ignore_index,
        shift=int(shift),
        softcap=softcap,
        temperature=temperature,
        group=group,
        shard_sizes=sizes,
    )
    outputs = _run(x, weight, bias, loss, mode, None, workspace_mib, counted_rows_bound, portable)
    return outputs["log_probability"], outputs["entropy"]
