"""llm.c's model file and debug state, written from a transformers GPT-2 with no help from llmc."""

from __future__ import annotations

import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor
from torch.nn import functional

from traces import Model, backward

BLOCK_MODULES = ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"]


def write_header(file: BinaryIO, *words: int) -> None:
    file.write(struct.pack(f"<{len(words)}i", *words).ljust(1024, b"\0"))


def write_values(file: BinaryIO, values: Tensor) -> None:
    file.write(values.detach().flatten().contiguous().view(torch.uint8).numpy().data)


def padding(model: Model) -> int:
    return int(-model.config.vocab_size % 128)


def write_tensors(file: BinaryIO, model: Model, pick: Callable[[Any], Tensor]) -> None:
    base = model.transformer
    write_values(file, functional.pad(pick(base.wte.weight), (0, 0, 0, padding(model))))
    write_values(file, pick(base.wpe.weight))
    for module in BLOCK_MODULES:
        for kind in ("weight", "bias"):
            for block in base.h:
                write_values(file, pick(block.get_parameter(f"{module}.{kind}")).t())
    write_values(file, pick(base.ln_f.weight))
    write_values(file, pick(base.ln_f.bias))


def write_model(path: Path, model: Model, dtype: torch.dtype = torch.float32) -> None:
    c = model.config
    sizes = [c.n_positions, c.vocab_size, c.n_layer, c.n_head, c.n_embd]
    with path.open("wb") as file:
        version = 3 if dtype == torch.float32 else 5
        write_header(file, 20240326, version, *sizes, c.vocab_size + padding(model))
        write_tensors(file, model, lambda parameter: parameter.to(dtype))


def write_debug_state(path: Path, model: Model, batch: Tensor) -> None:
    logits, _, loss = backward(model, batch)
    with path.open("wb") as file:
        write_header(file, 20240327, 2, *batch.shape[1:])
        for values in (batch.int(), logits, loss.float()):
            write_values(file, values)
        write_tensors(file, model, lambda parameter: parameter.grad)
