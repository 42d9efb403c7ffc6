"""Keeps a patched model's fused loss in use inside transformers' Trainer and TRL's trainers."""

import contextlib
import functools
import importlib.util
import inspect
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _lm_head

if TYPE_CHECKING:
    from ._patch import Patch

# What we know of trl.add_fused_lm_head: its settings, and the keywords of the forward that it sets.
_TRL_SETTINGS = {"temperature", "cast_lm_head_to_fp32", "outputs"}
_TRL_OUTPUTS = {"log_probs", "entropy", "is_top1", "mean_logits", "log_sum_sq_probs"}
_TRL_KEYWORDS = ("fused_lm_head", "labels", "shift_labels", "num_items_in_batch")


def has_own_loss(model: Any) -> bool:
    from transformers.loss.loss_utils import ForCausalLMLoss

    return model.loss_function is not ForCausalLMLoss


@contextlib.contextmanager
def _setting(target: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(target, name) for name in values}
    vars(target).update(values)
    try:
        yield
    finally:
        vars(target).update(before)


@contextlib.contextmanager
def _inside(trainer: Any, state: "Patch") -> Iterator[None]:
    """Moves label_smoothing_factor into the fused loss, since a trainer would apply it to whole
    logits. Only the trainers whose loss is known to be the plain cross-entropy allow that."""
    method = type(trainer).compute_loss.__qualname__
    is_sft = method == "SFTTrainer.compute_loss" and getattr(trainer.args, "loss_type", "") == "nll"
    is_plain = method == "Trainer.compute_loss" and not has_own_loss(trainer.model)
    if trainer.compute_loss_func or not (is_sft or is_plain):
        yield
        return
    regularizers = dict(state.regularizers)
    if trainer.label_smoother:
        regularizers["label_smoothing"] = trainer.label_smoother.epsilon
    with (
        _setting(trainer, label_smoother=None),
        _setting(state, regularizers=regularizers, log_probs_are_the_loss=is_sft),
    ):
        yield


@functools.cache
def hook_trainer() -> None:
    """Wraps two methods of Trainer, which tells a model nothing of what it wants. They are
    unchanged for a model that is not patched."""
    if not importlib.util.find_spec("accelerate"):  # no Trainer can be made without it
        return
    from transformers import Trainer

    trainer_class: Any = Trainer
    step, loop = trainer_class.training_step, trainer_class.evaluation_loop

    @functools.wraps(step)
    def training_step(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        state = getattr(trainer.model, "llmc_patch", None)
        if state is None:
            return step(trainer, *args, **kwargs)
        with _inside(trainer, state), _setting(state, awaits_loss=True):
            loss = step(trainer, *args, **kwargs)
            if state.awaits_loss:
                state.say_bypassed(f"{type(trainer).__name__} computes the loss by its own means")
        return loss

    @functools.wraps(loop)
    def evaluation_loop(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        state = getattr(trainer.model, "llmc_patch", None)
        if state is None:
            return loop(trainer, *args, **kwargs)
        given = inspect.signature(loop).bind(trainer, *args, **kwargs).arguments
        loss_only = given.get("prediction_loss_only")
        if loss_only is None:
            loss_only = trainer.args.prediction_loss_only
        eval_logits = state.eval_logits or not loss_only
        with _inside(trainer, state), _setting(state, eval_logits=eval_logits):
            return loop(trainer, *args, **kwargs)

    trainer_class.training_step, trainer_class.evaluation_loop = training_step, evaluation_loop


def is_trl_forward(forward: Any) -> bool:
    """Whether trl.add_fused_lm_head made this method, in a form that we know."""
    function = getattr(forward, "__func__", None)
    return (
        isinstance(function, types.FunctionType)
        and "fused_lm_head" in (function.__kwdefaults__ or ())
        and set(function.__code__.co_freevars) >= _TRL_SETTINGS
    )


def _token_outputs(
    state: "Patch", wanted: tuple[str, ...], operands: tuple[Any, ...], **options: Any
) -> dict[str, Tensor]:
    """The per-token fields of TRL's FusedCausalLMOutput. `operands` is x, weight and bias."""
    x, weight, bias = operands
    loss = functools.partial(state.loss, *operands, reduction="none", **options)
    regularizers = state.regularizers if state.log_probs_are_the_loss else {}
    if regularizers != state.regularizers:
        state.say_once(f"this trainer's loss has no place for {' and '.join(state.regularizers)}")
    out = loss(
        **regularizers, return_predicted="is_top1" in wanted, return_entropy="entropy" in wanted
    )
    fields = {"log_probs": -(out if isinstance(out, Tensor) else out.loss)}
    if "entropy" in wanted:
        fields["entropy"] = out.entropy
    if "is_top1" in wanted:
        fields["is_top1"] = out.predicted == options["target"]
    with torch.no_grad():
        if "log_sum_sq_probs" in wanted:  # p^2 is, but for its sum, p at half the temperature
            colder = loss(temperature=options["temperature"] / 2)
            fields["log_sum_sq_probs"] = colder + 2 * fields["log_probs"]
        if "mean_logits" in wanted and state.options.get("softcap"):
            uniform = loss(label_smoothing=1.0, return_lse=True)  # loses lse - mean(logits)
            fields["mean_logits"] = uniform.lse - uniform.loss
        elif "mean_logits" in wanted:
            mean = (x * weight.mean(0).to(x.dtype)).sum(-1, dtype=torch.float32)
            mean = (mean + (0 if bias is None else bias.mean())) / options["temperature"]
            fields["mean_logits"] = mean * (options["target"] != -100)
    return fields


def _trl_output(model: Any, settings: dict[str, Any], args: Any, inputs: dict[str, Any]) -> Any:
    from trl.trainer.utils import FusedCausalLMOutput

    _, labels, shifted, count = (inputs.pop(name, None) for name in _TRL_KEYWORDS)
    # Padding the labels, where TRL cuts the last hidden state off, saves a copy of the others.
    target = (
        torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100) if shifted is None else shifted
    )
    kept = slice(-1 if shifted is None else None)

    def fused(x: Tensor, weight: Tensor, bias: Tensor | None) -> dict[str, Tensor]:
        operands, context = (x, weight, bias), contextlib.ExitStack()
        with context:
            if settings["cast_lm_head_to_fp32"]:
                context.enter_context(torch.autocast(x.device.type, enabled=False))
                operands = (x.float(), weight.float(), None if bias is None else bias.float())
            options = {"target": target.to(x.device), "temperature": settings["temperature"]}
            return _token_outputs(model.llmc_patch, settings["outputs"], operands, **options)

    hidden = model.base_model(*args, **inputs | {"use_cache": False}).last_hidden_state
    fields = _lm_head.call(model.lm_head, hidden, fused)
    fields = {name: values[:, kept] for name, values in fields.items()}
    mask = target[:, kept].to(fields["log_probs"].device) != -100
    loss = -fields["log_probs"].sum() / (mask.sum().clamp(min=1) if count is None else count)
    return FusedCausalLMOutput(loss=loss, label_mask=mask, **fields)


def fuse_trl_forward(method: Any) -> Callable[..., Any]:
    """TRL's trainers set a forward that gives log-probabilities when it is called with
    `fused_lm_head=True`. The result answers those calls with our kernel, and passes on the rest."""
    theirs = method.__func__
    settings = dict(inspect.getclosurevars(theirs).nonlocals)
    unknown_outputs = [name for name in settings["outputs"] if name not in _TRL_OUTPUTS]
    unknown_keywords = [name for name in theirs.__kwdefaults__ if name not in _TRL_KEYWORDS]

    @functools.wraps(theirs)
    def forward(model: Any, *args: Any, **inputs: Any) -> Any:
        if not inputs.get("fused_lm_head"):
            return theirs(model, *args, **inputs)
        unknown = unknown_outputs + [key for key in unknown_keywords if inputs.get(key) is not None]
        # To cast the head, TRL also replaces its forward.
        obstacle = _lm_head.obstacle(model.lm_head, settings["cast_lm_head_to_fp32"])
        if obstacle or unknown:
            model.llmc_patch.say_bypassed(obstacle or f"TRL asks for {unknown[0]}")
            return theirs(model, *args, **inputs)
        return _trl_output(model, settings, args, inputs)

    return types.MethodType(forward, method.__self__)
