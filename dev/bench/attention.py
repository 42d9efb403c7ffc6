"""Causal attention: forward and backward, and with "-forward" the forward pass alone."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import llmc_torch
from measure import Row, Settings, both_directions

SHAPES = {  # batch, length, heads, KV heads, head size
    "gpt2": (64, 1024, 12, 12, 64),
    "llama1b": (8, 2048, 32, 8, 64),
    "llama8b": (2, 8192, 32, 8, 128),
    "gemma1b": (4, 4096, 4, 1, 256),
    "tiny": (2, 32, 4, 2, 16),
}


def torch_attention(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1]
        ).transpose(1, 2)


def run(shape: str, settings: Settings) -> dict[str, Row]:
    batch, length, heads, kv_heads, size = SHAPES[shape]
    inputs = [
        torch.randn(batch, length, count, size, device=settings.device, dtype=torch.bfloat16)
        for count in (heads, kv_heads, kv_heads)
    ]
    functions: dict[str, Callable[..., Tensor]] = {
        "cudnn": partial(torch_attention, SDPBackend.CUDNN_ATTENTION),
        "flash2": partial(torch_attention, SDPBackend.FLASH_ATTENTION),
        "llmc": llmc_torch.causal_attention,
        "llmc-portable": partial(llmc_torch.causal_attention, portable=True),
        "llmc-window": partial(llmc_torch.causal_attention, window=1024),
    }
    rows = both_directions(functions, inputs, settings)
    forward_flops = 2 * batch * heads * length * length * size
    for name, row in rows.items():
        if "ms" in row and "window" not in name:
            row["tflops"] = (
                forward_flops * (1 if name.endswith("-forward") else 3.5) / row["ms"] / 1e9
            )
    return rows
