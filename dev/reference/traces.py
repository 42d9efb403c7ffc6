"""Traces a transformers model, in the names and layouts of dev/parity/trace.h."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

IGNORED = -100
SIGN_PERIOD = 65521
DECODED_TOKENS = 4

Model = Any  # a transformers causal language model
Folds = dict[str, Tensor]

# Our name, then the modules whose parameters are stacked into it.
GPT2_MODULES = {
    "attention_norm": ["ln_1"],
    "qkv": ["attn.c_attn"],
    "attention_out": ["attn.c_proj"],
    "mlp_norm": ["ln_2"],
    "mlp_up": ["mlp.c_fc"],
    "mlp_down": ["mlp.c_proj"],
}
LLAMA_MODULES = {
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention_out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "mlp_up": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp_down": ["mlp.down_proj"],
}
QWEN3_MODULES = LLAMA_MODULES | {"q_norm": ["self_attn.q_norm"], "k_norm": ["self_attn.k_norm"]}
GEMMA_MODULES = QWEN3_MODULES | {
    "attention_out_norm": ["post_attention_layernorm"],
    "mlp_norm": ["pre_feedforward_layernorm"],
    "mlp_out_norm": ["post_feedforward_layernorm"],
}


@dataclass(frozen=True)
class Settings:
    steps: int = 10  # 0: one backward pass and no update
    buckets: int = 4093
    learning_rate: float = 1e-4
    weight_decay: float = 0.1
    # Above the usual 1e-8, which turns the rounding noise of a zero gradient into whole steps.
    epsilon: float = 1e-5
    gradient_clip: float = 1.0
    muon: bool = False  # such a reference holds only what the optimizer bears on


@functools.cache
def signs(device: torch.device) -> Tensor:
    state, values = 1, []
    for _ in range(SIGN_PERIOD):
        state = state * 48271 % 2147483647
        values.append(1.0 if state >> 30 else -1.0)
    return torch.tensor(values, device=device)


def fold(tensor: Tensor, buckets: int) -> Tensor:
    def rows(values: Tensor, width: int) -> Tensor:
        return functional.pad(values, (0, -len(values) % width)).view(-1, width)

    values = tensor.detach().float().flatten()
    signed = (rows(values, SIGN_PERIOD) * signs(values.device)).flatten()[: len(values)]
    return rows(signed, min(buckets, len(values))).sum(0, dtype=torch.float64).cpu()


def is_gpt2(model: Model) -> bool:
    return bool(model.config.model_type == "gpt2")


def blocks(model: Model) -> Iterator[tuple[str, dict[str, list[Any]]]]:
    """Each block's name, and its modules under our names."""
    base = model.base_model
    tables = {"gpt2": GPT2_MODULES, "qwen3": QWEN3_MODULES, "gemma3_text": GEMMA_MODULES}
    table = tables.get(model.config.model_type, LLAMA_MODULES)
    for layer, block in enumerate(base.h if is_gpt2(model) else base.layers):
        modules = {ours: [block.get_submodule(p) for p in paths] for ours, paths in table.items()}
        yield f"block.{layer}", modules


def final_norm(model: Model) -> Any:
    return model.base_model.ln_f if is_gpt2(model) else model.base_model.norm


def tensors(model: Model, pick: Callable[[Any], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """`pick` of every parameter, stacked and turned as our tensors are."""

    def stacked(name: str, modules: list[Any]) -> Iterator[tuple[str, Tensor]]:
        for kind in ("weight", "bias"):
            if getattr(modules[0], kind, None) is not None:
                whole = torch.cat([pick(getattr(module, kind)) for module in modules])
                yield f"{name}.{kind}", whole.T if is_gpt2(model) and whole.ndim == 2 else whole

    yield "token_embedding", pick(model.get_input_embeddings().weight)
    if is_gpt2(model):
        yield "position_embedding", pick(model.base_model.wpe.weight)
    if model.lm_head.weight is not model.get_input_embeddings().weight:
        yield "head", pick(model.lm_head.weight)
    yield from stacked("final_norm", [final_norm(model)])
    for block, parts in blocks(model):
        for name, modules in parts.items():
            yield from stacked(f"{block}.{name}", modules)


def watch_activations(model: Model, keep: Callable[[str, Tensor], None]) -> ExitStack:
    hooks = ExitStack()

    def watch(module: Any, before: str | None, after: str | None) -> None:
        def hook(_: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            for name, values in ((before, inputs[0]), (after, output)):
                if name:
                    keep(name, values)

        hooks.enter_context(module.register_forward_hook(hook))

    def watch_side_by_side(modules: list[Any], name: str) -> None:
        outputs: dict[Any, Tensor] = {}

        def hook(module: Any, _: Any, output: Tensor) -> None:
            outputs[module] = output
            if len(outputs) == len(modules):
                keep(name, torch.cat([outputs.pop(each) for each in modules], dim=-1))

        for module in modules:
            hooks.enter_context(module.register_forward_hook(hook))

    # Only the attention function sees q and k after their norms and RoPE.
    def attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **more: Any) -> Any:
        keep(f"block.{module.layer_idx}.qkv", torch.cat([q, k, v], dim=1).transpose(1, 2))
        return sdpa_attention_forward(module, q, k, v, *rest, **more)

    AttentionInterface.register("watched", attention)
    AttentionMaskInterface.register("watched", sdpa_mask)  # or else there would be no windows
    hooks.callback(setattr, model.config, "_attn_implementation", "sdpa")
    model.config._attn_implementation = "watched"
    for block, parts in blocks(model):
        watch(parts["attention_norm"][0], f"{block}.input", f"{block}.attention_norm")
        watch(parts["attention_out"][0], f"{block}.attention", None)
        watch(parts["mlp_norm"][0], f"{block}.mlp_input", f"{block}.mlp_norm")
        watch_side_by_side(parts["mlp_up"], f"{block}.mlp_up")
        watch(parts["mlp_down"][0], f"{block}.mlp_activated", None)
    watch(final_norm(model), "final_input", "final_norm")
    return hooks


def backward(model: Model, batch: Tensor, autocast: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """Leaves the gradients for batch [inputs, targets]; gives logits, token losses and loss."""
    tokens, targets = batch.to(model.device).long()
    model.eval()  # no dropout
    model.zero_grad()
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        logits = model(tokens, use_cache=False).logits
    # PyTorch's fp32 softmax over a real vocabulary is too coarse for a trained model's gradients.
    losses = functional.cross_entropy(
        logits.double().flatten(0, 1), targets.flatten(), reduction="none"
    )
    loss = losses.sum() / (targets != IGNORED).sum()
    torch.autograd.backward(loss)
    return logits.detach(), losses.detach(), loss.detach()


def fold_results(model: Model, logits: Tensor, losses: Tensor, buckets: int) -> Folds:
    folds = {
        "output.logits": fold(logits, buckets),
        "output.token_losses": fold(losses, buckets),
        "output.decoded_logits": fold(logits[0, -DECODED_TOKENS:], buckets),
    }
    for name, gradient in tensors(model, lambda parameter: parameter.grad):
        folds[f"gradient.{name}"] = fold(gradient, buckets)
    return folds


def make_optimizers(model: Model, settings: Settings) -> list[torch.optim.Optimizer]:
    rate, decay = settings.learning_rate, settings.weight_decay
    layers = model.base_model.h if is_gpt2(model) else model.base_model.layers
    hidden = {p: None for p in layers.parameters() if p.ndim == 2 and settings.muon}
    rest = [p for p in model.parameters() if p not in hidden]
    groups = [
        {"params": [p for p in rest if p.ndim == rank], "weight_decay": own_decay}
        for rank, own_decay in ((2, decay), (1, 0.0))
    ]
    adamw = torch.optim.AdamW(groups, rate, (0.9, 0.95), settings.epsilon)
    if not hidden:
        return [adamw]
    return [adamw, torch.optim.Muon(list(hidden), rate, decay, adjust_lr_fn="match_rms_adamw")]


def record(model: Model, batch: Tensor, settings: Settings) -> Folds:
    """The fp32 trace. The model is left trained."""
    folds: Folds = {}

    def keep(name: str, values: Tensor) -> None:
        folds[name] = fold(values, settings.buckets)

    def fold_weights() -> Folds:
        weights = tensors(model, lambda parameter: parameter.detach()) if settings.steps else ()
        return {name: fold(values, settings.buckets) for name, values in weights}

    before = fold_weights()
    optimizers = make_optimizers(model, settings)
    with watch_activations(model, lambda name, values: keep(f"activation.{name}", values)):
        logits, losses, loss = backward(model, batch)
    folds |= fold_results(model, logits, losses, settings.buckets)
    for step in range(1, max(settings.steps, 1) + 1):
        if step > 1:
            _, _, loss = backward(model, batch)
        # A sum in fp32 over a large tensor is too coarse to be a reference.
        norms = [p.grad.norm(dtype=torch.float64) for p in model.parameters()]
        norm = torch.stack(norms).norm()
        keep(f"loss.step.{step}", loss)
        keep(f"gradient_norm.step.{step}", norm)
        if settings.steps:
            torch.nn.utils.clip_grads_with_norm_(model.parameters(), settings.gradient_clip, norm)
            for optimizer in optimizers:
                optimizer.step()
    for name, after in fold_weights().items():
        folds[f"update.{name}"] = after - before[name]
    return folds


def write_reference(
    path: Path, model: Model, batch: Tensor, settings: Settings, autocast: bool = False
) -> None:
    """With `autocast`, bf16 runs will be held to twice its error in each output and gradient."""
    rounded: Folds = {}
    if autocast:
        logits, losses, _ = backward(model, batch, autocast=True)
        rounded = fold_results(model, logits, losses, settings.buckets)
    folds = record(model, batch, settings)
    metadata = {key: str(float(value)) for key, value in asdict(settings).items()}
    for name, values in rounded.items():
        metadata[name] = f"{(values - folds[name]).norm() / folds[name].norm():.4e}"
    stored = {name: values.float() for name, values in folds.items()}
    if settings.muon:
        kinds = ("loss.", "gradient_norm.", "update.")
        stored = {name: values for name, values in stored.items() if name.startswith(kinds)}
    save_file(stored | {"batch": batch.int().contiguous()}, path, metadata)
