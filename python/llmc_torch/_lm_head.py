"""Runs a fused loss in place of a model's `lm_head` module, whatever wraps or hooks it."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Fused = Callable[[Tensor, Tensor, Tensor | None], Any]  # takes x, weight and bias

_WIDTH_MULTIPLE = 8  # that the GPU's fastest kernels need


def _is_lora(head: Any) -> bool:
    return "peft" in sys.modules and isinstance(head, sys.modules["peft"].tuners.lora.Linear)


def _wrapped(head: Any) -> Any:
    """The module that a PEFT wrapper calls, or None for any other head."""
    if _is_lora(head):
        return head.base_layer
    if "peft" in sys.modules and isinstance(head, sys.modules["peft"].utils.ModulesToSaveWrapper):
        names = [] if head.disable_adapters else head.active_adapters
        is_saved = names and all(name in head.modules_to_save for name in names)
        return head.modules_to_save[names[0]] if is_saved else head.original_module
    return None


def _adapters(head: Any) -> list[str]:
    """The LoRA adapters that add to the base layer's logits."""
    if not _is_lora(head) or head.disable_adapters or head.merged:
        return []
    return [name for name in head.active_adapters if name in head.lora_A]


def _hooks(module: Any) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def _is_hooked(module: Any) -> bool:
    """accelerate's hook is a wrapper as the instance's forward, which calls _old_forward."""
    return bool(_hooks(module)) or hasattr(module, "_old_forward")


def obstacle(head: Any, forward_is_known: bool = False, is_gathered: bool = False) -> str | None:
    """Why this head has to make its logits, or None if `call` can stand in for it."""
    hooks = _hooks(head)
    for hook in hooks:
        if not getattr(hook, "__module__", "").startswith("torch.distributed.fsdp"):
            return "lm_head has a hook, which may read or change the logits"
    if "forward" in head.__dict__ and not (forward_is_known or hasattr(head, "_old_forward")):
        return "lm_head's forward has been replaced"
    if _is_lora(head) and head.disable_adapters and head.merged:
        return "lm_head's adapter is disabled but still merged"
    for name in _adapters(head):
        if name in head.lora_variant or _is_hooked(head.lora_B[name]):
            return "lm_head's adapter is not plain LoRA"
    is_gathered = is_gathered or bool(hooks)  # FSDP's hook will replace the sharded weight
    if _wrapped(head) is not None:
        return obstacle(_wrapped(head), is_gathered=is_gathered)
    if type(head).forward is not torch.nn.Linear.forward:
        return f"lm_head is a {type(head).__module__}.{type(head).__name__}"
    if not is_gathered and hasattr(head.weight, "__tensor_flatten__"):  # quantized, or sharded
        return f"lm_head's weight is a {type(head.weight).__name__}"
    return None


def _with_lora(head: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
    """x W^T + s (x A^T) B^T is one product, [x, s x A^T] [W, B]^T. Merging the adapter into W
    instead would round small updates away, and could not express its dropout."""
    inputs, weights = [x], [weight]
    for name in _adapters(head):
        down, up, scale = head.lora_A[name], head.lora_B[name], head.scaling[name]
        low_rank = down(head.lora_dropout[name](x.to(down.weight.dtype))) * scale
        padding = (0, -low_rank.shape[-1] % _WIDTH_MULTIPLE)
        inputs.append(F.pad(low_rank.to(x.dtype), padding))
        weights.append(F.pad(up.weight.to(weight.dtype), padding))
        if up.bias is not None:
            bias = (up.bias * scale + (0 if bias is None else bias)).to(weight.dtype)
    return torch.cat(inputs, -1), torch.cat(weights, -1), bias


def call(head: Any, hidden: Tensor, fused: Fused) -> Any:
    """Gives `fused` the operands of the logits that `head(hidden)` would make."""

    def with_adapters(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        return fused(*_with_lora(head, x, weight, bias))

    def forward(x: Tensor) -> Any:
        if _wrapped(head) is None:
            return fused(x.to(head.weight.device), head.weight, head.bias)
        return call(_wrapped(head), x, with_adapters if _adapters(head) else fused)

    if not _is_hooked(head):
        return forward(hidden)
    # FSDP gathers the weight, and accelerate loads an offloaded one, only around the module's call.
    slot = "_old_forward" if hasattr(head, "_old_forward") else "forward"
    before = vars(head).get(slot)
    setattr(head, slot, forward)
    try:
        return head(hidden)
    finally:
        if before is None:
            delattr(head, slot)
        else:
            setattr(head, slot, before)
