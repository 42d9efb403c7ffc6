"""A transformers model's step with llmc_torch.patch, beside the unpatched model and Liger's loss.

All three share fp32 weights and AdamW state, and run eagerly under bf16 autocast.
"""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import llmc_torch
import losses
import random_models
from measure import Contender, Row, Settings, interleave, peak_memory, relative_error

SHAPES = {"qwen0.5b": ("qwen2.5-0.5b", 8, 1024), "tiny": ("tiny", 2, 16)}  # model, batch, length


def run(shape: str, settings: Settings) -> dict[str, Row]:
    name, batch, length = SHAPES[shape]
    model = random_models.build(name, settings.device)
    patched = llmc_torch.patch(copy.copy(model))
    # A rate of 0 does all of an update's work, and leaves every contender the same weights.
    optimizer = torch.optim.AdamW(model.parameters(), 0.0, fused=True)
    tokens = torch.randint(model.config.vocab_size, (batch, length), device=settings.device)
    autocast = partial(torch.autocast, settings.device, torch.bfloat16)

    def own_loss(model: Callable[..., dict[str, Tensor]]) -> Tensor:
        with autocast():
            return model(tokens, labels=tokens)["loss"]

    def liger_loss() -> Tensor:
        with autocast():
            hidden = model.base_model(tokens).last_hidden_state
        labels = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=-100)
        return random_models.head_loss(model, hidden, labels, losses.liger())

    def loss_and_gradient(loss: Callable[[], Tensor]) -> tuple[float, Tensor]:
        value = loss()
        gradients = torch.autograd.grad(value, list(model.parameters()))
        return value.item(), torch.cat([gradient.flatten() for gradient in gradients])

    def contender(loss: Callable[[], Tensor]) -> Contender:
        step = partial(random_models.train_step, model, optimizer, loss)

        def facts() -> Row:
            step()
            row = peak_memory(step, settings.device)
            if settings.errors:
                row["loss"], gradient = loss_and_gradient(loss)
                want_loss, want_gradient = loss_and_gradient(partial(own_loss, model))
                row["loss_error"] = abs(row["loss"] / want_loss - 1)
                row["gradient_error"] = relative_error(gradient, want_gradient)
            return row

        return Contender(step, facts)

    makers = {
        "unpatched": partial(contender, partial(own_loss, model)),
        "llmc": partial(contender, partial(own_loss, patched)),
        "liger": partial(contender, liger_loss),
    }
    return interleave(makers, settings)
