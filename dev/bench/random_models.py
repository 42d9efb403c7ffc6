"""transformers models with random fp32 weights, and their optimizer step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

GPT2 = {  # layers, heads, width
    "d12": (12, 12, 768),
    "d48": (48, 25, 1600),
    "d6": (6, 6, 384),
}
LLAMA_FAMILY = {  # model type, vocabulary, layers, width, MLP width, heads, KV heads
    "qwen2.5-0.5b": ("qwen2", 151936, 24, 896, 4864, 14, 2),
    "llama3.2-1b": ("llama", 128256, 16, 2048, 8192, 32, 8),
    "tiny": ("qwen2", 300, 2, 32, 64, 4, 2),
}


def build(name: str, device: str, one_layer: bool = False) -> Any:
    """`name` is the trainer's name for the model."""
    from transformers import AutoConfig, AutoModelForCausalLM

    if name in GPT2:
        layers, heads, width = GPT2[name]
        no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        kind, vocabulary = "gpt2", 50304
        fields: dict[str, Any] = {"activation_function": "gelu_pytorch_tanh", **no_dropout}
    else:
        kind, vocabulary, layers, width, mlp_width, heads, kv_heads = LLAMA_FAMILY[name]
        fields = {"intermediate_size": mlp_width, "num_key_value_heads": kv_heads}
    config = AutoConfig.for_model(
        kind,
        vocab_size=vocabulary,
        num_hidden_layers=1 if one_layer else layers,
        hidden_size=width,
        num_attention_heads=heads,
        tie_word_embeddings=True,
        use_cache=False,
        **fields,
    )
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config)


def head_loss(model: Any, hidden: Tensor, labels: Tensor, loss: Callable[..., Tensor]) -> Tensor:
    return loss(hidden.flatten(0, 1).bfloat16(), model.lm_head.weight.bfloat16(), labels.flatten())


def train_step(model: Any, optimizer: torch.optim.Optimizer, loss: Callable[[], Tensor]) -> None:
    loss().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
