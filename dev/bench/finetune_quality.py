#!/usr/bin/env python3
"""Tunes a real model on a text in three ways, with llmc and with PEFT, and prints held-out losses.

Both run on the CPU in fp32, for one pass over the same sequences, with llmc's default rates and
schedule. Each has its own order of the data, and its own random A.
"""

import argparse
import json
import math
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

LLMC = Path(__file__).resolve().parents[2] / "bin/llmc"
LENGTH, STEPS, HELD_OUT, RANK = 128, 30, 12, 16
WAYS = {
    "all weights": "",
    "LoRA": f"--lora-rank {RANK}",
    "QLoRA": f"--lora-rank {RANK} --quantize nf4",
}


def with_llmc(name: str, way: str, train: Tensor, held_out: Tensor) -> list[float]:
    """The held-out loss before and after."""
    with tempfile.TemporaryDirectory() as folder:
        for file, tokens in (("train.bin", train), ("held_out.bin", held_out)):
            header = struct.pack("<3i", 20240801, 7, len(tokens)).ljust(1024, b"\0")
            Path(folder, file).write_bytes(header + tokens.int().numpy().tobytes())
        flags = (
            f"-i {folder}/train.bin -j {folder}/held_out.bin -b 1 -t {LENGTH} -v {STEPS} -m -1 -s 0"
        )
        command = [
            str(LLMC),
            "train",
            "--device",
            "cpu",
            "-e",
            name,
            *flags.split(),
            *WAYS[way].split(),
        ]
        lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [float(line.split()[-1]) for line in lines.splitlines() if line.startswith("val loss")]


def loss_of(model: Any, sequence: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(model(sequence[None, :-1]).logits[0], sequence[1:])


def rate_factor(done: int) -> float:
    warmup = math.ceil(STEPS / 10)
    if done < warmup:
        return (done + 1) / warmup
    return 0.1 + 0.45 * (1 + math.cos(math.pi * (done - warmup) / (STEPS - warmup)))


def with_peft(name: str, way: str, train: Tensor, held_out: Tensor) -> list[float]:
    torch.manual_seed(0)
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    quantized = {"quantization_config": nf4, "device_map": "cpu"} if way == "QLoRA" else {}
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **quantized)
    if WAYS[way]:
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
        )
    model.train()  # in eval mode, bitsandbytes repacks its weights for inference alone

    @torch.no_grad()
    def score() -> float:
        return (
            sum(float(loss_of(model, row)) for row in held_out.unfold(0, LENGTH + 1, LENGTH))
            / HELD_OUT
        )

    before = score()
    optimizer = torch.optim.AdamW(
        model.parameters(), 2e-4 if WAYS[way] else 2e-5, (0.9, 0.95), weight_decay=0
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor)
    for row in train.unfold(0, LENGTH + 1, LENGTH)[torch.randperm(STEPS)]:
        loss_of(model, row).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return [before, score()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text", type=Path, help="its start is trained on, and what follows is held out"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    counts = [STEPS * LENGTH + 1, HELD_OUT * LENGTH + 1]
    text = arguments.text.read_text()[: 10 * sum(counts)]
    ids = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    train, held_out = torch.tensor(ids[: sum(counts)]).split(counts)
    for way in WAYS:
        for trainer, tune in (("llmc", with_llmc), ("PyTorch", with_peft)):
            before, after = tune(arguments.model, way, train, held_out)
            print(
                json.dumps({"way": way, "trainer": trainer, "before": before, "after": after}),
                flush=True,
            )


if __name__ == "__main__":
    main()
