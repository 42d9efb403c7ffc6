"""Time to a validation loss: our optimizers and recipe, beside PyTorch with torch.optim.Muon.

All train one shape on the installed Python packages' sources, which need no download. The recipe
is given fewer steps and nothing else; the others warm up over 5% of the steps and then fall in a
line to 0. `ms` is the time in steps: it leaves out compiling and validation.

`run_transfer` tries the recipe where it was not tuned: GPT-2 on the packages' C and C++ headers,
against AdamW at three rates with twice the steps.

The tokenizer is SmolLM2's from the Hugging Face cache, or $TOKENIZER.
"""

import hashlib
import json
import os
import subprocess
import sysconfig
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

import random_models
from losses import PEERS
from measure import Row, Settings, one_by_one


class Shape(NamedTuple):
    width: int
    mlp_width: int
    layers: int
    heads: int
    batch: int
    length: int
    steps: int
    recipe_steps: int


SHAPES = {
    "123m": Shape(768, 2048, 12, 6, 32, 1024, 800, 600),
    "tiny": Shape(16, 32, 1, 2, 2, 16, 40, 20),
}
TRANSFER_SHAPES = {"51m": Shape(512, 2048, 8, 8, 16, 1024, 1000, 500), "tiny": SHAPES["tiny"]}
TRANSFER_RATES = ("5e-4", "1e-3", "2e-3")
MUON_RATE, ADAMW_RATE, WEIGHT_DECAY = 6e-3, 7e-4, 0.1  # AdamW's beat 1.5e-3 and 3e-3
VOCABULARY, VALIDATION_BATCHES, CURVE_POINTS = 49152, 16, 20
PACKAGES = Path(sysconfig.get_path("purelib"))
TINY_CORPUS = (Path(torch.nn.__file__).parent, "*.py")
LLMC = Path(__file__).resolve().parents[2] / "bin/llmc"


def config_of(shape: Shape) -> dict[str, Any]:
    return {
        "model_type": "qwen3",
        "vocab_size": VOCABULARY,
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.heads,
        "head_dim": shape.width // shape.heads,
        "max_position_embeddings": shape.length,
        "tie_word_embeddings": True,
    }


def gpt2_config_of(shape: Shape) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "vocab_size": VOCABULARY,
        "n_embd": shape.width,
        "n_inner": shape.mlp_width,
        "n_layer": shape.layers,
        "n_head": shape.heads,
        "n_positions": shape.length,
    }


def llmc(*arguments: object) -> None:
    command = [str(LLMC), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"status {result.returncode}: {result.stderr[-160:]}")


def write_corpus(folder: Path, sources: Path, pattern: str) -> None:
    """Files are split by their hash, so that identical ones appear once."""
    texts = {}
    for path in sources.rglob(pattern):
        if 2_000 < path.stat().st_size < 200_000:
            data = path.read_bytes()
            texts[hashlib.sha256(data).hexdigest()] = data.decode(errors="replace")
    tokenizer = os.environ.get("TOKENIZER", "HuggingFaceTB/SmolLM2-135M-Instruct")
    for split in ("train", "val"):
        digests = [digest for digest in sorted(texts) if (digest < "05") == (split == "val")]
        rows = folder / f"{split}.jsonl"
        rows.write_text("".join(json.dumps({"text": texts[digest]}) + "\n" for digest in digests))
        llmc("tokenize", "--tokenizer", tokenizer, "--out", folder / split, rows)


def result(seconds: list[float], losses: list[float], validation_loss: float) -> Row:
    """The curve has the seconds so far, and the mean training loss since its last point."""
    bounds = [len(losses) * point // CURVE_POINTS for point in range(CURVE_POINTS + 1)]
    curve = [
        [round(sum(seconds[:stop]), 2), round(fmean(losses[first:stop]), 4)]
        for first, stop in pairwise(bounds)
    ]
    return {"ms": 1e3 * sum(seconds), "val_loss": validation_loss, "curve": curve}


def trainer(shape: Shape, folder: Path, device: str, flags: str) -> Row:
    flags += f" -b {shape.batch} -t {shape.length} -v {shape.steps} -m {VALIDATION_BATCHES}"
    flags += f" -s 0 -r 0 --device {device}"
    data = ["-i", folder / "train_*.bin", "-j", folder / "val_*.bin"]
    with tempfile.TemporaryDirectory() as run_folder:
        llmc("train", "-e", folder / "config.json", *data, "-o", run_folder, *flags.split())
        log = Path(run_folder, "metrics.jsonl").read_text()
    rows = [json.loads(line) for line in log.splitlines()]
    steps = [row for row in rows if row["event"] == "train"]
    validations = [row["loss"] for row in rows if row["event"] == "validation"]
    return result([s["seconds"] for s in steps], [s["loss"] for s in steps], validations[-1])


def read_sequences(folder: Path, split: str, length: int, device: str) -> Tensor:
    shards = [bytearray(path.read_bytes()) for path in sorted(folder.glob(f"{split}_*.bin"))]
    tokens = torch.cat([torch.frombuffer(s, dtype=torch.uint16, offset=1024) for s in shards])
    return tokens.to(device).long().unfold(0, length + 1, length)


def make_optimizers(model: Any) -> list[torch.optim.Optimizer]:
    hidden = [p for p in model.base_model.layers.parameters() if p.ndim == 2]
    rest = [
        {"params": [model.lm_head.weight], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    return [
        torch.optim.Muon(hidden, MUON_RATE, WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, MUON_RATE, (0.9, 0.95), fused=True),
    ]


def pytorch(shape: Shape, folder: Path, settings: Settings) -> Row:
    """fp32 weights under bf16 autocast, with each block and the loss compiled."""
    from transformers import AutoConfig, AutoModelForCausalLM

    device, batch, steps = settings.device, shape.batch, shape.steps
    torch._dynamo.config.recompile_limit = 256  # a block may compile once for each layer
    with torch.device(device):
        model: Any = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config_of(shape)))
    for block in model.base_model.layers:
        block.compile(dynamic=False)
    loss_function, optimizers = PEERS["compile"](), make_optimizers(model)
    train, val = (read_sequences(folder, s, shape.length, device) for s in ("train", "val"))
    order = torch.randperm(len(train), device=device)
    order = order.repeat(steps * batch // len(train) + 1)

    def loss_of(rows: Tensor) -> Tensor:
        with torch.autocast(device, torch.bfloat16):
            hidden = model.base_model(rows[:, :-1], use_cache=False).last_hidden_state
        return random_models.head_loss(model, hidden, rows[:, 1:], loss_function)

    torch.autograd.backward(loss_of(train[order[:batch]]))  # compiles
    model.zero_grad()
    if not settings.rounds:
        return {}
    # The host waits only at the curve's points.
    seconds, losses, warmup, every = [], [], steps // 20, steps // CURVE_POINTS
    model.lm_head.weight[0, 0].item()
    began = time.perf_counter()
    for step in range(steps):
        loss = loss_of(train[order[step * batch : (step + 1) * batch]])
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        share = min((step + 1) / warmup, (steps - step) / (steps - warmup))
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = MUON_RATE * share
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.detach())
        if (step + 1) % every == 0:
            model.lm_head.weight[0, 0].item()
        seconds.append(time.perf_counter() - began)
        began += seconds[-1]
    # With gradients on, so that nothing compiles again.
    held_out = [loss_of(rows.contiguous()).item() for rows in val.split(batch)[:VALIDATION_BATCHES]]
    return result(seconds, torch.stack(losses).tolist(), sum(held_out) / len(held_out))


def schedule_of(shape: Shape) -> str:
    return f"-x {shape.steps} -u {shape.steps // 20} -k linear -q 0 -c {WEIGHT_DECAY}"


def run(name: str, settings: Settings) -> dict[str, Row]:
    shape = SHAPES[name]
    flags = {
        "llmc-fast": f"-x {shape.recipe_steps} --recipe fast",
        "llmc-muon": f"{schedule_of(shape)} -l {MUON_RATE} --optimizer muon",
        "llmc-adamw": f"{schedule_of(shape)} -l {ADAMW_RATE}",
    }
    if settings.device == "cuda":
        flags["llmc-fast-fp8"] = flags["llmc-fast"] + " --precision fp8"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_corpus(folder, *(TINY_CORPUS if name == "tiny" else (PACKAGES, "*.py")))
        (folder / "config.json").write_text(json.dumps(config_of(shape)))
        contenders = {n: partial(trainer, shape, folder, settings.device, flags[n]) for n in flags}
        contenders["compile"] = partial(pytorch, shape, folder, settings)
        return one_by_one(contenders, settings)


def run_transfer(name: str, settings: Settings) -> dict[str, Row]:
    shape = TRANSFER_SHAPES[name]
    flags = {f"llmc-adamw-{rate}": f"{schedule_of(shape)} -l {rate}" for rate in TRANSFER_RATES}
    flags["llmc-fast"] = f"-x {shape.recipe_steps} --recipe fast"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_corpus(folder, *(TINY_CORPUS if name == "tiny" else (PACKAGES, "*.h")))
        (folder / "config.json").write_text(json.dumps(gpt2_config_of(shape)))
        contenders = {n: partial(trainer, shape, folder, settings.device, flags[n]) for n in flags}
        return one_by_one(contenders, settings)
