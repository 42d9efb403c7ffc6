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
_FUSED_BYTES = 1024 * _MIB  # the library's default workspace


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> None:
    if x.dim() < 1 or weight.dim() != 2 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            "x must be [..., width] and weight [vocabulary, width], "
            f"not {list(x.shape)} and {list(weight.shape)}"
        )
    require_shape("bias", bias, weight.shape[:1])
    require_shape("target", target, x.shape[:-1])
    require_labels(target)


def _workspace_limit(workspace_mib: float | None) -> int:
    if workspace_mib is None:
        return 0
    if not 0 < workspace_mib < 2**40:
        raise ValueError(f"workspace_mib must be above 0 and finite, not {workspace_mib}")
    return math.ceil(workspace_mib * _MIB)


def _plan(head: Head, loss: Loss, bounds_peak: bool) -> tuple[list[str], Head]:
    """The gradients to make in the forward call, and the head with the two calls' workspace limits.
    The library then chooses the tiles. Every rank of a group finds the same.

    With `bounds_peak`, the limit is on all memory beyond the inputs and their gradients.
    """
    limit = head.workspace_bytes[0]
    wanted = _wanted(head)
    classes = max(loss.shard_sizes) if loss.shard_sizes else head.weight.shape[0]
    elements = classes * head.weight.shape[1] if "dweight" in wanted else 0
    dweight_bytes = elements * head.weight.element_size()
    sum_bytes = 0 if head.weight.dtype == torch.float32 else 4 * elements

    # A gradient can be made before its upstream is known where that is one number.
    is_scalar = loss.reduction != "none" and not {"log_sum_exp", "entropy"} & {
        *loss.outputs.split()
    }
    if is_scalar and head.mode == "fused" and not (bounds_peak and sum_bytes > limit):
        # The fp32 sum exceeds the gradient that it will become.
        excess = sum_bytes - dweight_bytes if bounds_peak and sum_bytes else 0
        # Backward holds both, so a workspace as large as the gradient adds nothing to the peak.
        free = dweight_bytes if sum_bytes and dweight_bytes > _FUSED_BYTES else 0
        return wanted, head._replace(workspace_bytes=[limit - excess if limit else free, limit])

    # The GPU's bf16 kernels sum dx on their way through the logits, for one matmul.
    sums_dx = head.x.is_cuda and head.dtype == torch.bfloat16 and not head.filter_eps
    early = ["dx"] if is_scalar and sums_dx and "dx" in wanted else []
    if not bounds_peak:
        return early, head
    # In one call the library makes part of dweight from dx's tiles, and keeps its buffers in the
    # rest. It cannot do so with shards, and a traced backward pass may scale a copy of dweight.
    if is_scalar and sums_dx and not loss.group and not torch.compiler.is_compiling():
        return wanted, head._replace(mode="lean")
    # The forward call borrows the room of the weight's gradient, which does not exist yet.
    limit = max(1, limit - loss.target.numel() * _abi.SAVED_ROW_BYTES)
    return early, head._replace(workspace_bytes=[limit + dweight_bytes, limit])


def _wanted(head: Head) -> list[str]:
    return [GRADIENTS[at] for at, tensor in enumerate(head[:3]) if wants_gradient(tensor)]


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
    if mode is not None and mode not in _abi.MODES:
        raise ValueError(f"mode must be 'fused', 'lean' or None, not {mode!r}")
    limit, bound = _workspace_limit(workspace_mib), counted_rows_bound or 0
    head = Head(
        x, weight, bias, dtype, mode or "fused", filter_eps or 0.0, [limit, limit], bound, portable
    )
    early, head = _plan(head, loss, bounds_peak=mode is None and limit > 0)
    kept = early if early == _wanted(head) else [*early, "saved"]
    loss = loss._replace(outputs=" ".join([loss.outputs, *kept]))
    outputs = loss.named(linear_loss(*head, *loss))
    if early:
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
