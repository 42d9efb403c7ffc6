"""transformers models with random weights, and their optimizer step."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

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
        if "sliding_window" in fields:  # one of each kind
            fields |= {"num_hidden_layers": 2, "sliding_window_pattern": 2}
    config = AutoConfig.for_model(**fields)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def use_flex_attention(model: Any, length: int) -> None:
    """In the layers with a window. transformers gives those to SDPA with a mask, which then visits
    every pair of tokens."""
    from transformers import AttentionInterface

    window = model.config.sliding_window

    def sees(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Any:
        return (key <= query) & (query - key < window)

    mask = create_block_mask(sees, None, None, length, length, device=model.device)

    def attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
        options = {"scale": module.scaling, "enable_gqa": True}
        q, k = q.to(v.dtype), k.to(v.dtype)
        out: Any
        if module.sliding_window:
            out = flex_attention(q, k, v, block_mask=mask, **options)
        else:
            out = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=True, **options
            )
        return out.transpose(1, 2), None

    AttentionInterface.register("windowed", attention)
    model.config._attn_implementation = "windowed"


def head_loss(model: Any, hidden: Tensor, labels: Tensor, loss: Callable[..., Tensor]) -> Tensor:
    return loss(hidden.flatten(0, 1).bfloat16(), model.lm_head.weight.bfloat16(), labels.flatten())


def train_step(model: Any, optimizer: torch.optim.Optimizer, loss: Callable[[], Tensor]) -> None:
    loss().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
