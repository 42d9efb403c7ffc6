"""What the losses share: their options, their outputs and the llmc_loss struct."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _abi, _shards
from ._checks import require_positive, require_shape
from ._library import Call, raise_label_errors
from ._operator import Gradients

DIFFERENTIABLE = ("loss", "log_probability", "entropy", "log_sum_exp")
_LOSS_OUTPUTS = (*DIFFERENTIABLE, "predicted", "accuracy", "saved")


class LossOutput(NamedTuple):
    """A loss with the extras that were asked for. The others are None."""

    loss: Tensor
    lse: Tensor | None
    predicted: Tensor | None
    accuracy: Tensor | None


class EntropyOutput(NamedTuple):
    """A LossOutput with each token's entropy."""

    loss: Tensor
    lse: Tensor | None
    predicted: Tensor | None
    accuracy: Tensor | None
    entropy: Tensor


class Loss(NamedTuple):
    """The trailing arguments of every loss operator."""

    target: Tensor
    class_weight: Tensor | None = None
    token_weight: Tensor | None = None
    outputs: str = "loss"  # what the operator returns: field names from ops.h, between spaces
    reduction: str = "mean"
    ignore_index: int = -100
    shift: int = 0
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    softcap: float | None = None
    temperature: float = 1.0
    token_scaling: bool = False
    group: str | None = None
    shard_sizes: Sequence[int] | None = None

    def check(self, rows: Sequence[int], columns: int) -> None:
        """What the library cannot see, or would read as a default. It checks the rest."""
        if self.reduction not in _abi.REDUCTIONS:
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {self.reduction!r}")
        require_positive("temperature", self.temperature)
        require_positive("softcap", self.softcap)
        classes = sum(self.shard_sizes) if self.shard_sizes else columns
        require_shape("the class weights", self.class_weight, [classes])
        require_shape("token_weight", self.token_weight, rows)
        for name in ("target", "class_weight", "token_weight"):
            if wants_gradient(getattr(self, name)):
                raise ValueError(f"{name} gets no gradient: detach it")

    def named(self, outputs: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.outputs.split(), outputs, strict=True))


SCHEMA = (
    "Tensor target, Tensor? class_weight, Tensor? token_weight, str outputs, str reduction, "
    "SymInt ignore_index, SymInt shift, float label_smoothing, float z_loss, float? softcap, "
    "float temperature, bool token_scaling, str? group, SymInt[]? shard_sizes"
)
# What follows the Loss in a backward operator.
RESUMED_SCHEMA = "Tensor? saved" + "".join(f", Tensor? {name}_upstream" for name in DIFFERENTIABLE)


def split(arguments: Sequence[Any]) -> tuple[Loss, Sequence[Any]]:
    """The Loss, and the arguments of RESUMED_SCHEMA, of which a forward call has none."""
    return Loss(*arguments[: len(Loss._fields)]), arguments[len(Loss._fields) :]


def wants_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def output_names(lse: bool, predicted: bool, accuracy: bool) -> list[str]:
    wanted = {"loss": True, "log_sum_exp": lse, "predicted": predicted, "accuracy": accuracy}
    return [name for name, is_wanted in wanted.items() if is_wanted]


def result_of(outputs: Mapping[str, Tensor]) -> Tensor | LossOutput | EntropyOutput:
    lse, predicted, accuracy = extras = [
        outputs.get(name) for name in ("log_sum_exp", "predicted", "accuracy")
    ]
    if "entropy" in outputs:
        return EntropyOutput(outputs["loss"], lse, predicted, accuracy, outputs["entropy"])
    if all(extra is None for extra in extras):
        return outputs["loss"]
    return LossOutput(outputs["loss"], lse, predicted, accuracy)


def allocate_output(name: str, rows: Tensor, loss: Loss) -> Tensor:
    """`rows` is [..., width]."""
    shape = rows.shape[:-1]
    if name == "saved":
        return rows.new_empty((*shape, _abi.SAVED_ROW_BYTES), dtype=torch.uint8)
    is_scalar = name == "accuracy" or (name == "loss" and loss.reduction != "none")
    dtype = torch.int64 if name == "predicted" else torch.float32
    return rows.new_empty(() if is_scalar else shape, dtype=dtype)


def as_matrix(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """[..., width] as [rows, width] with dense rows that do not overlap; a view if possible."""
    width = tensor.shape[-1]
    matrix = tensor.to(dtype).reshape(math.prod(tensor.shape[:-1]), width)
    return matrix if matrix.stride(1) == 1 and matrix.stride(0) >= width else matrix.contiguous()


def row_stride(matrix: Tensor) -> int:
    return max(matrix.stride(0), matrix.shape[1])


def describe(
    call: Call, loss: Loss, rows: Tensor, outputs: Mapping[str, Tensor], resumed: Sequence[Any]
) -> _abi.Loss:
    """`rows` is [..., length, width]."""
    raise_label_errors()
    struct = _abi.Loss(
        rows=math.prod(rows.shape[:-1]),
        labels=None if loss.target.is_floating_point() else call.dense(loss.target, torch.int64),
        shift=loss.shift,
        sequence_length=rows.shape[-2] if rows.dim() > 1 else 0,
        ignore_index=loss.ignore_index,
        has_ignore_index=True,
        reduction=_abi.REDUCTIONS[loss.reduction],
        label_smoothing=loss.label_smoothing,
        z_loss=loss.z_loss,
        softcap=loss.softcap or 0,
        temperature=loss.temperature,
        class_weights=call.dense(loss.class_weight, torch.float32),
        token_weights=call.dense(loss.token_weight, torch.float32),
        token_scaling=loss.token_scaling,
        **{name: call.address(outputs[name]) for name in outputs if name in _LOSS_OUTPUTS},
    )
    if loss.group and loss.shard_sizes:
        struct.shards = _shards.describe(call, loss.group, loss.shard_sizes)
    if resumed:
        _resume(call, struct, *resumed)
    return struct


def _resume(call: Call, struct: _abi.Loss, saved: Tensor | None, *upstreams: Tensor | None) -> None:
    """Makes `struct` the backward half of a call. A graph that was exported without gradients
    has nothing `saved`, and the library then finds each row's statistics again."""
    struct.saved = call.dense(saved, torch.uint8)
    struct.reuse_saved = saved is not None
    for name, upstream in zip(DIFFERENTIABLE, upstreams, strict=True):
        if upstream is not None:
            values = upstream.float().reshape(-1)
            stride = values.stride(0) if values.numel() > 1 else 0
            setattr(struct, f"{name}_upstream", _abi.Upstream(call.address(values), stride))


def mark_outputs(ctx: Any, outputs: Mapping[str, Tensor]) -> None:
    ctx.mark_non_differentiable(*(outputs[name] for name in outputs if name not in DIFFERENTIABLE))


def keep_for_backward(ctx: Any, loss: Loss, *tensors: Tensor | None) -> None:
    ctx.loss_options = loss[3:]  # all but its three tensors
    ctx.save_for_backward(*tensors, *loss[:3])


def kept_for_backward(ctx: Any, upstreams: Gradients) -> tuple[list[Any], Loss, Gradients]:
    """The kept tensors, the loss, and the upstreams in the order of DIFFERENTIABLE."""
    *tensors, target, class_weight, token_weight = ctx.saved_tensors
    loss = Loss(target, class_weight, token_weight, *ctx.loss_options)
    named = loss.named(upstreams)
    return tensors, loss, [named.get(name) for name in DIFFERENTIABLE]
