"""Gives a transformers causal language model the fused loss."""

import dataclasses
import functools
import inspect
import types
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import _lm_head, _trainers
from ._linear import linear_cross_entropy
from ._logits import cross_entropy

Model = TypeVar("Model", bound=torch.nn.Module)

# Models whose forward is the body, one linear head and, where this says so, a softcap.
_HAS_SOFTCAP = {
    "GPT2LMHeadModel": False,
    "LlamaForCausalLM": False,
    "MistralForCausalLM": False,
    "Qwen2ForCausalLM": False,
    "Qwen3ForCausalLM": False,
    "GemmaForCausalLM": False,
    "Gemma2ForCausalLM": True,
    "Gemma3ForCausalLM": True,
}
_REGULARIZERS = ("label_smoothing", "z_loss")
_OPTIONS = (*_REGULARIZERS, "mode", "workspace_mib", "filter_eps", "portable")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn(message: str) -> None:
    """Under torch.compile, this runs while tracing and leaves the graph whole."""
    warnings.warn(f"llmc_torch: {message}", stacklevel=2)


@dataclasses.dataclass
class Patch:
    """A patched model's `llmc_patch`."""

    eval_logits: bool
    regularizers: dict[str, float]  # the options that change the loss
    options: dict[str, Any]  # linear_cross_entropy's others
    # The rest is for _trainers.
    log_probs_are_the_loss: bool = False  # the trainer only negates and averages them
    awaits_loss: bool = False  # a training step has begun, and has not used the fused loss yet
    said: tuple[str, ...] = ()

    def say_once(self, message: str) -> None:
        if message not in self.said:
            self.said += (message,)
            _warn(message)

    def say_bypassed(self, reason: str) -> None:
        self.awaits_loss = False
        self.say_once(f"the fused loss is bypassed, because {reason}")

    def loss(self, x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Any:
        if self.awaits_loss and torch.is_grad_enabled():
            self.awaits_loss = False
        return linear_cross_entropy(x, weight, bias=bias, **self.options, **options)


def _mean_loss(
    function: Callable[..., Any], rows: Tensor, labels: Tensor, inputs: dict[str, Any]
) -> Any:
    """Calls a loss of ours as transformers' ForCausalLMLoss reads `labels` and the other `inputs`.
    `rows` is the hidden states or the logits."""
    shifted = inputs.get("shift_labels")
    # Trainer gives the number of labels in the whole step, over micro-batches and ranks.
    count = inputs.get("num_items_in_batch")
    loss = function(
        target=(labels if shifted is None else shifted.reshape(rows.shape[:-1])).to(rows.device),
        ignore_index=inputs.get("ignore_index", -100),
        reduction="mean" if count is None else "sum",
        shift=1 if shifted is None else 0,
    )
    if isinstance(count, Tensor):
        return loss / count.to(rows.device).clamp(min=1)
    return loss if count is None else loss / max(count, 1)


def _without_logits(model: Any, labels: Tensor, inputs: dict[str, Any]) -> Any:
    from transformers.modeling_outputs import CausalLMOutputWithPast

    state: Patch = model.llmc_patch

    def fused(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        function = functools.partial(state.loss, x, weight, bias, **state.regularizers)
        return _mean_loss(function, x, labels, inputs)

    body = model.base_model(**inputs, return_dict=True)
    return CausalLMOutputWithPast(
        loss=_lm_head.call(model.lm_head, body.last_hidden_state, fused),
        past_key_values=body.past_key_values,
        hidden_states=body.hidden_states,
        attentions=body.attentions,
    )


def _with_logits(model: Any, output: Any, labels: Tensor, inputs: dict[str, Any]) -> Any:
    """Adds the loss, with the patch's regularizers, to the output of a call without labels."""
    regularizers = model.llmc_patch.regularizers
    function = functools.partial(cross_entropy, output.logits, axis=-1, **regularizers)
    return type(output)(loss=_mean_loss(function, output.logits, labels, inputs), **output)


def _forward(model: Any, original: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    """A call with labels."""
    state: Patch = model.llmc_patch
    if _trainers.has_own_loss(model):
        state.say_bypassed("the model has its own loss_function, which patch's options leave alone")
        return original(model, **inputs)
    obstacle = _lm_head.obstacle(model.lm_head)
    if obstacle:
        state.say_bypassed(obstacle)
    kept = inputs.get("logits_to_keep", 0)
    logits_are_asked = (
        isinstance(kept, Tensor) or kept or (state.eval_logits and not model.training)
    )
    if (obstacle or logits_are_asked) and not state.regularizers:
        return original(model, **inputs)

    labels, return_dict = inputs.pop("labels"), inputs.pop("return_dict", None)
    if obstacle or logits_are_asked:
        output = _with_logits(model, original(model, **inputs, return_dict=True), labels, inputs)
    else:
        inputs.pop("logits_to_keep", None)
        output = _without_logits(model, labels, inputs)
    if model.config.return_dict if return_dict is None else return_dict:
        return output
    return (output.loss, output.logits, *(output[k] for k in output if k not in ("loss", "logits")))


@functools.cache
def _patched_class(base: Any) -> Any:
    """A subclass under the same name. Unlike a method set on the instance, it follows the model
    into copies, pickles and DataParallel's replicas."""
    original = base.forward
    signature = inspect.signature(original)
    positional = tuple(signature.parameters)[1:]

    class Patched(base):  # type: ignore[misc]
        llmc_patch: Patch | None = None

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            inputs = dict(zip(positional, args, strict=False), **kwargs)
            if self.llmc_patch is None or inputs.get("labels") is None:
                return original(self, *args, **kwargs)
            return _forward(self, original, inputs)

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "forward" and self.llmc_patch and _trainers.is_trl_forward(value):
                value = _trainers.fuse_trl_forward(value)
            super().__setattr__(name, value)

        def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
            return _new_patched, (base,), self.__getstate__()

    # Trainer and generate read the signature. functools.wraps would let accelerate unwrap it.
    Patched.forward.__signature__ = signature  # type: ignore[attr-defined]
    Patched.forward.__qualname__ = original.__qualname__
    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(Patched, name, getattr(base, name))
    _trainers.hook_trainer()
    return Patched


def _new_patched(base: Any) -> Any:
    """Pickles name this function."""
    return object.__new__(_patched_class(base))


def _check_forward(model: Any, forward: Any) -> None:
    """`forward` is set on the instance, where it hides the class's."""
    if "_original_forward" in vars(model):
        raise ValueError("call patch before Accelerator.prepare, which has wrapped this forward")
    own = (type(model).forward, inspect.unwrap(type(model).forward))
    if getattr(forward, "__func__", None) not in own and not _trainers.is_trl_forward(forward):
        raise ValueError("this model's forward has been replaced: call patch before that is done")


def patch(model: Model, *, eval_logits: bool = False, **options: Any) -> Model:
    """Makes `model` use the fused loss when it is given labels, and returns it.

    Such a call has None for its logits, unless `eval_logits` is set and the model is in eval mode,
    or a Trainer is predicting. The options label_smoothing, z_loss, mode, workspace_mib,
    filter_eps and portable go to linear_cross_entropy.
    """
    inner: Any = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    family = type(inner).forward.__qualname__.removesuffix(".forward")
    if family not in _HAS_SOFTCAP:
        raise TypeError(
            f"patch takes {', '.join(_HAS_SOFTCAP)}, not {type(inner).__name__}: "
            "call linear_cross_entropy on its hidden states"
        )
    for name in options:
        if name not in _OPTIONS:
            raise TypeError(f"patch has no option {name!r}: it takes {', '.join(_OPTIONS)}")
    regularizers = {name: value for name in _REGULARIZERS if (value := options.pop(name, 0))}
    if _HAS_SOFTCAP[family]:
        options["softcap"] = inner.config.final_logit_softcapping
    state = Patch(eval_logits, regularizers, options)
    if hasattr(inner, "llmc_patch"):
        inner.llmc_patch = state
        return model

    # A model loaded with a device map has a wrapper as its forward, which calls _old_forward.
    slot = "_old_forward" if hasattr(inner, "_old_forward") else "forward"
    forward = vars(inner).get(slot)
    if forward is not None:
        _check_forward(inner, forward)
    inner.__class__ = _patched_class(inner.__class__)
    inner.llmc_patch = state
    inner.loss_type = inner.loss_type or "ForCausalLM"  # GPT-2's default, without its log line
    if _trainers.is_trl_forward(forward):
        setattr(inner, slot, _trainers.fuse_trl_forward(forward))
    elif forward is not None:
        setattr(inner, slot, types.MethodType(type(inner).forward, inner))
    return model
