"""Time one fp32 GPT-2 training step on the CPU: llmc beside eager PyTorch, on the same threads.

    make train_gpt2 && python dev/bench/cpu_step.py

A step is the forward pass, the backward pass, gradient clipping and AdamW. PyTorch runs
transformers' GPT-2 with fused attention, fused AdamW and no dropout. One side runs after the
other. OMP_NUM_THREADS sets the threads of both.
"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from step import ROOT, write_shard

LEARNING_RATE, WEIGHT_DECAY, CLIP, WARMUP_STEPS = 1e-4, 0.1, 1.0, 2


def config_of(shape: argparse.Namespace) -> transformers.PretrainedConfig:
    return transformers.AutoConfig.for_model(
        "gpt2",
        n_layer=shape.layers,
        n_embd=shape.width,
        n_head=shape.heads,
        activation_function="gelu_pytorch_tanh",
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        use_cache=False,
    )


def llmc_ms(shape: argparse.Namespace) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        config, shard = Path(folder, "config.json"), Path(folder, "tokens.bin")
        config.write_text(json.dumps(config_of(shape).to_dict()))
        write_shard(shard, 4 * shape.batch * (shape.length + 1))
        flags = f"-b {shape.batch} -t {shape.length} -x {WARMUP_STEPS + shape.steps} -r 0 -v 0 -s 0"
        flags += f" -l {LEARNING_RATE} -c {WEIGHT_DECAY}"
        command = [str(ROOT / "train_gpt2"), "-e", str(config), "-i", str(shard), *flags.split()]
        output = subprocess.check_output(command, text=True)
    return [float(ms) for ms in re.findall(r"^step .*\| ([\d.]+) ms", output, re.MULTILINE)]


def pytorch_ms(shape: argparse.Namespace) -> list[float]:
    config = config_of(shape)
    build: Callable[..., torch.nn.Module] = transformers.AutoModelForCausalLM.from_config
    model = build(config, attn_implementation="sdpa").train()
    optimizer = torch.optim.AdamW(
        model.parameters(), LEARNING_RATE, (0.9, 0.95), weight_decay=WEIGHT_DECAY, fused=True
    )
    tokens = torch.randint(config.vocab_size, (shape.batch, shape.length + 1))
    times = []
    for _ in range(WARMUP_STEPS + shape.steps):
        started = time.perf_counter()
        optimizer.zero_grad()
        logits = model(tokens[:, :-1]).logits.flatten(0, 1)
        torch.autograd.backward(torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten()))
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        times.append((time.perf_counter() - started) * 1e3)
    return times


SIDES = {"llmc": llmc_ms, "pytorch": pytorch_ms}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=SIDES)
    defaults = {"layers": 12, "width": 768, "heads": 12}
    for name, default in (defaults | {"batch": 4, "length": 64, "steps": 5}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default}")
    shape = parser.parse_args()

    print(f"{'':8} {'ms a step':>10} {'tokens/s':>10}")
    times = {}
    for side in [shape.only] if shape.only else SIDES:
        times[side] = statistics.median(SIDES[side](shape)[WARMUP_STEPS:])
        rate = shape.batch * shape.length / times[side] * 1e3
        print(f"{side:8} {times[side]:10.1f} {rate:10.0f}", flush=True)
    if not shape.only:
        print(f"llmc runs at {times['pytorch'] / times['llmc']:.2f} times PyTorch's speed")


if __name__ == "__main__":
    main()
