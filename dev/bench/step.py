"""A whole optimizer step: the trainer, as a program, beside PyTorch with each block compiled.

These cannot share the card's memory, so they run one after another, for equally many steps.
"""

import contextlib
import random
import re
import struct
import subprocess
import tempfile
import time
from array import array
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import random_models
from losses import PEERS, LossFunction
from measure import MIB, Row, Settings, one_by_one, peak_memory, timing, turn_ms


class Shape(NamedTuple):
    model: str
    batch: int
    length: int


SHAPES = {
    "gpt2": Shape("d12", 64, 1024),
    "gpt2-b4": Shape("d12", 4, 1024),
    "gpt2-1.5b": Shape("d48", 16, 1024),
    "qwen0.5b": Shape("qwen2.5-0.5b", 32, 1024),
    "llama1b": Shape("llama3.2-1b", 8, 2048),
    "gemma1b": Shape("gemma3-1b", 8, 2048),
    "tiny": Shape("d6", 1, 16),
}
ROOT = Path(__file__).resolve().parents[2]
TOKENS_BELOW = 50000
WARMUP_STEPS = 3
ATTENTION_KERNELS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
]


def write_shard(path: Path, count: int) -> None:
    header = struct.pack("<3i", 20240520, 1, count).ljust(1024, b"\0")
    tokens = array("H", random.Random(0).choices(range(TOKENS_BELOW), k=count))
    path.write_bytes(header + tokens.tobytes())


def run_watching_memory(command: list[str], device: str) -> tuple[str, Row]:
    """A program's output, and the most device memory that it used, its CUDA context included."""

    def free_bytes() -> int:
        return torch.cuda.mem_get_info()[0] if device == "cuda" else 0

    before = least = free_bytes()
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(command, stdout=log, stderr=log) as process:
            while process.poll() is None:
                least = min(least, free_bytes())
                time.sleep(0.05)
        log.seek(0)
        output = log.read()
    if process.returncode:
        raise RuntimeError(f"status {process.returncode}: {output[-160:]}")
    return output, {"peak_mib": (before - least) / MIB} if device == "cuda" else {}


def trainer(
    shape: Shape, settings: Settings, flags: str, warmups: int = WARMUP_STEPS, timed: int = 0
) -> Row:
    model, batch, length = shape
    program = ROOT / ("train_gpt2cu" if settings.device == "cuda" else "train_gpt2")
    steps = warmups + (timed or 2 * settings.rounds)
    with tempfile.TemporaryDirectory() as folder:
        shard = Path(folder, "tokens.bin")
        write_shard(shard, 4 * batch * (length + 1))
        flags += f" -e {model} -b {batch} -t {length} -x {steps} -l 1e-4 -v 0 -s 0"
        command = [str(program), "-i", str(shard), *flags.split()]
        output, memory = run_watching_memory(command, settings.device)
    times = re.findall(r"^step .*\| ([\d.]+) ms", output, re.MULTILINE)
    if not times:
        raise RuntimeError(f"no step times in its output: {output[-160:]}")
    return {**timing([float(ms) for ms in times[warmups:]]), **memory}


def pytorch(shape: Shape, settings: Settings, loss_name: str, flex: bool = True) -> Row:
    """fp32 weights and AdamW state."""
    loss_function = PEERS[loss_name]()
    model = random_models.build(shape.model, settings.device, one_layer=not settings.rounds)
    if flex and "sliding_window" in random_models.SHAPES[shape.model]:
        random_models.use_flex_attention(model, shape.length)
    return time_pytorch(model, shape, settings, loss_function, compiles=True)


def transformers(shape: Shape, settings: Settings, liger: bool) -> Row:
    """As its Trainer runs a model: eagerly, with its own loss, or with use_liger_kernel."""
    model = random_models.build(shape.model, settings.device, one_layer=not settings.rounds)
    if liger:  # this also changes the family's module, for the rest of the process
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model=model)
    tokens = torch.randint(TOKENS_BELOW, shape[1:], device=settings.device)

    def loss() -> Any:
        with torch.autocast(settings.device, torch.bfloat16):
            return model(tokens, labels=tokens).loss

    return time_steps(model, loss, settings)


def time_pytorch(
    model: Any, shape: Shape, settings: Settings, loss_function: LossFunction, compiles: bool
) -> Row:
    """Under bf16 autocast, with cuDNN's attention where that runs."""
    (name, batch, length), device = shape, settings.device
    torch._dynamo.config.recompile_limit = 256  # a block may compile once for each layer
    body = model.base_model
    for block in body.h if name in random_models.GPT2 else body.layers:
        if compiles:
            block.compile(dynamic=False)
    tokens = torch.randint(TOKENS_BELOW, (batch, length + 1), device=device)

    def loss() -> Tensor:
        cudnn = sdpa_kernel(ATTENTION_KERNELS, set_priority=True)
        with (
            torch.autocast(device, torch.bfloat16),
            cudnn if tokens.is_cuda else contextlib.nullcontext(),
        ):
            hidden = body(tokens[:, :-1]).last_hidden_state
        return random_models.head_loss(model, hidden, tokens[:, 1:], loss_function)

    return time_steps(model, loss, settings)


def time_steps(model: Any, loss: Callable[[], Tensor], settings: Settings) -> Row:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    step = partial(random_models.train_step, model, optimizer, loss)
    for _ in range(WARMUP_STEPS - 1):
        step()
    memory = peak_memory(step, settings.device)
    times = [turn_ms(step, 1, settings.device) for _ in range(settings.rounds)]
    return {**timing(times), **memory}


def run(shape: str, settings: Settings) -> dict[str, Row]:
    flags = {"llmc": "-r 0"}
    if shape == "gpt2":
        flags |= {f"llmc-r{level}": f"-r {level}" for level in (1, 2, 3)}
    if shape == "gemma1b":
        flags["llmc-full-head"] = "-r 0 --head full"
    if shape not in ("gpt2-b4", "tiny"):
        flags["llmc-fp8"] = "-r 0 --precision fp8"
    contenders = {name: partial(trainer, SHAPES[shape], settings, flags[name]) for name in flags}
    contenders["compile"] = partial(pytorch, SHAPES[shape], settings, "compile")
    contenders["compile-liger"] = partial(pytorch, SHAPES[shape], settings, "liger")
    if shape == "gemma1b":
        contenders["compile-sdpa"] = partial(pytorch, SHAPES[shape], settings, "compile", False)
        contenders["transformers"] = partial(transformers, SHAPES[shape], settings, False)
        contenders["transformers-liger"] = partial(transformers, SHAPES[shape], settings, True)
    return time_trainers(contenders, SHAPES[shape].batch * SHAPES[shape].length, settings)


def time_trainers(
    contenders: Mapping[str, Callable[[], Row]], step_tokens: int, settings: Settings
) -> dict[str, Row]:
    rows = one_by_one(contenders, settings)
    for row in rows.values():
        if "ms" in row:
            row["tokens_per_s"] = step_tokens / row["ms"] * 1e3
    return rows
