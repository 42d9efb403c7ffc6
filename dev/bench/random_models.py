"""transformers models with random weights, and their optimizer step."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

SHAPES = json.loads((Path(__file__).parents[1] / "model_shapes.json").read_text())
GPT2 = [name for name, shape in SHAPES.items() if shape["model_type"] == "gpt2"]


def build(
    name: str, device: str, one_layer: bool = False, dtype: torch.dtype = torch.float32
) -> Any:
    """`name` is the trainer's name for the model."""
    from transformers import AutoConfig, AutoModelForCausalLM

    fields = SHAPES[name] | {"use_cache": False}
    if name in GPT2:  # as PyTorch runs it fastest
        fields |= {"vocab_size": 50304, "activation_function": "gelu_pytorch_tanh"}
        fields |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    if one_layer:
        fields["num_hidden_layers"] = 1
    config = AutoConfig.for_model(**fields)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def head_loss(model: Any, hidden: Tensor, labels: Tensor, loss: Callable[..., Tensor]) -> Tensor:
    return loss(hidden.flatten(0, 1).bfloat16(), model.lm_head.weight.bfloat16(), labels.flatten())


def train_step(model: Any, optimizer: torch.optim.Optimizer, loss: Callable[[], Tensor]) -> None:
    loss().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
