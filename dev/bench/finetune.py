"""A fine-tuning step: the trainer's LoRA and QLoRA beside PEFT, and all weights with offloading.

The adapter has rank 16, on every linear layer of the blocks.
"""

from functools import partial

import torch

import random_models
import step
from losses import PEERS
from measure import Row, Settings

SHAPES = {"llama8b": step.Shape("llama3.1-8b", 2, 2048), "tiny": step.SHAPES["tiny"]}
RANK = 16
OFFLOADED_MICRO_BATCHES = 32


def peft_step(shape: step.Shape, settings: Settings, compiles: bool) -> Row:
    """A frozen bf16 base, with fp32 adapters under bf16 autocast."""
    import peft

    model = random_models.build(shape.model, settings.device, not settings.rounds, torch.bfloat16)
    peft.get_peft_model(
        model, peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    )
    return step.time_pytorch(model, shape, settings, PEERS["compile"](), compiles)


def run_lora(name: str, settings: Settings) -> dict[str, Row]:
    shape, lora = SHAPES[name], f"--lora-rank {RANK}"
    flags = {
        "llmc": f"{lora} -r 0",
        "llmc-nf4": f"{lora} -r 0 --quantize nf4",
        "llmc-nf4-r3": f"{lora} -r 3 --quantize nf4 --head lean",
    }
    contenders = {key: partial(step.trainer, shape, settings, flags[key]) for key in flags}
    contenders["peft"] = partial(peft_step, shape, settings, False)
    contenders["peft-compile"] = partial(peft_step, shape, settings, True)
    return step.time_trainers(contenders, shape.batch * shape.length, settings)


def run_offload(name: str, settings: Settings) -> dict[str, Row]:
    """At 8B, the host needs 90 GiB, and a step takes seconds, so only one is timed."""
    shape = SHAPES[name]
    tokens = shape.batch * shape.length * (2 if name == "tiny" else OFFLOADED_MICRO_BATCHES)
    flags = f"-d {tokens} -r 1 --offload optimizer"
    contender = partial(step.trainer, shape, settings, flags, warmups=1, timed=1)
    return step.time_trainers({"llmc": contender}, tokens, settings)
