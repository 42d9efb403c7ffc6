"""Gives a transformers causal language model the fused loss."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ._linear import linear_cross_entropy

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
_OPTIONS = ("label_smoothing", "z_loss", "mode", "workspace_mib", "filter_eps", "portable")


def _plain_head(model: Any) -> torch.nn.Linear:
    head = model.lm_head
    if type(head) is not torch.nn.Linear:
        raise TypeError(
            f"the fused loss reads lm_head's weight and would bypass this {type(head).__name__}: "
            "leave lm_head a plain torch.nn.Linear, with no adapter or quantization"
        )
    return head


def _loss(
    model: Any, hidden: Tensor, labels: Tensor, inputs: dict[str, Any], **options: Any
) -> Any:
    head = _plain_head(model)
    device = head.weight.device
    shifted = inputs.get("shift_labels")
    # Trainer gives the number of labels in the whole step, over micro-batches and ranks.
    count = inputs.get("num_items_in_batch")
    loss = linear_cross_entropy(
        hidden.to(device),
        head.weight,
        (labels if shifted is None else shifted.reshape(hidden.shape[:-1])).to(device),
        head.bias,
        ignore_index=inputs.get("ignore_index", -100),
        reduction="mean" if count is None else "sum",
        shift=1 if shifted is None else 0,
        **options,
    )
    if count is None:
        return loss
    return loss / (count.to(device).clamp(min=1) if isinstance(count, Tensor) else max(count, 1))


def _fused_forward(
    original: Callable[..., Any], eval_logits: bool, options: dict[str, Any]
) -> Callable[..., Any]:
    from transformers.modeling_outputs import CausalLMOutputWithPast

    positional = tuple(inspect.signature(original).parameters)[1:]

    @functools.wraps(original)  # Trainer and generate read the signature
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = dict(zip(positional, args, strict=False), **kwargs)
        labels = inputs.pop("labels", None)
        kept = inputs.pop("logits_to_keep", 0)
        wants_logits = isinstance(kept, Tensor) or kept or (eval_logits and not self.training)
        if labels is None or wants_logits:
            return original(self, *args, **kwargs)
        return_dict = inputs.pop("return_dict", None)
        body = self.base_model(**inputs, return_dict=True)
        output = CausalLMOutputWithPast(
            loss=_loss(self, body.last_hidden_state, labels, inputs, **options),
            past_key_values=body.past_key_values,
            hidden_states=body.hidden_states,
            attentions=body.attentions,
        )
        if self.config.return_dict if return_dict is None else return_dict:
            return output
        return (output.loss, None, *output.to_tuple()[1:])

    return forward


def patch(model: Model, *, eval_logits: bool = False, **options: Any) -> Model:
    """Makes `model` use the fused loss when it is given labels, and returns it.

    Such a call has None for its logits, unless `eval_logits` is set and the model is in eval mode.
    The options label_smoothing, z_loss, mode, workspace_mib, filter_eps and portable go to
    linear_cross_entropy.
    """
    inner: Any = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    original = type(inner).forward
    family = original.__qualname__.removesuffix(".forward")
    if family not in _HAS_SOFTCAP:
        raise TypeError(
            f"patch takes {', '.join(_HAS_SOFTCAP)}, not {type(inner).__name__}: "
            "call linear_cross_entropy on its hidden states"
        )
    for name in options:
        if name not in _OPTIONS:
            raise TypeError(f"patch has no option {name!r}: it takes {', '.join(_OPTIONS)}")
    _plain_head(inner)
    if _HAS_SOFTCAP[family]:
        options["softcap"] = inner.config.final_logit_softcapping
    # A model loaded with a device map has a wrapper as its forward, which calls _old_forward.
    slot = "_old_forward" if hasattr(inner, "_old_forward") else "forward"
    if "_original_forward" in vars(inner):
        raise ValueError("call patch before Accelerator.prepare, which has wrapped this forward")
    setattr(inner, slot, types.MethodType(_fused_forward(original, eval_logits, options), inner))
    return model
