"""Full-size random models, and a slice of the real GPT-2, against transformers on one GPU.

In fp32 they must match. In bf16 each output and gradient may err at most twice as much as it does
under transformers' bf16 autocast; for the slice, over many batches (see pooled.py).
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import pooled
import samples
from programs import ROOT
from traces import Settings, write_reference

SEQUENCES, LENGTH = 2, 256
SLICE, SLICE_LAYERS, SLICE_VOCABULARY, SLICE_BATCHES = "gpt2-slice", 2, 2048, 16

SHAPES = json.loads((ROOT / "dev" / "model_shapes.json").read_text())
RANDOM_MODELS = {name: name for name in ("gemma3-1b", "llama3.2-1b", "qwen2.5-0.5b")}
RANDOM_MODELS["gpt2-124m"] = "d12"


def make_slice(folder: Path) -> None:
    """GPT-2's first layers, with the tokens of a real text and the commonest others: 32 MB."""
    model, tokens = samples.load("openai-community/gpt2"), samples.read_tokens()
    others = [token for token in range(SLICE_VOCABULARY) if token not in tokens]
    kept = torch.cat([tokens.unique(), torch.tensor(others)])[:SLICE_VOCABULARY].sort().values
    sizes = {"n_layer": SLICE_LAYERS, "vocab_size": SLICE_VOCABULARY, "n_positions": LENGTH}
    part, weights = samples.random_model("gpt2", sizes), model.state_dict()
    for name in ("transformer.wte.weight", "lm_head.weight"):
        weights[name] = weights[name][kept]
    weights["transformer.wpe.weight"] = weights["transformer.wpe.weight"][:LENGTH]
    part.load_state_dict({name: weights[name] for name in part.state_dict()})
    samples.save_in_bf16(part, folder)
    (folder / "tokens.txt").write_text(
        " ".join(map(str, torch.searchsorted(kept, tokens).tolist()))
    )


def compare(arguments: argparse.Namespace, *operands: Path | str) -> tuple[bool, str]:
    program = ROOT / ("test_gpt2cu" if arguments.device == "cuda" else "test_gpt2")
    command = [program, *arguments.flags, *operands]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.returncode == 0, result.stdout + result.stderr


def write_random(name: str, folder: Path, arguments: argparse.Namespace) -> None:
    config = dict(SHAPES[RANDOM_MODELS[name]])
    family = config.pop("model_type")
    if arguments.layers:
        config["num_hidden_layers"] = arguments.layers
    with torch.device(arguments.device):
        model = samples.random_model(family, config, lively=False)
    samples.save_in_bf16(model, folder)
    length = LENGTH + config.get("sliding_window", 0)
    batch = samples.random_batch(model.config.vocab_size, SEQUENCES, length)
    write_reference(folder / "reference.safetensors", model, batch, Settings(steps=0), True)


def check_random(folder: Path, arguments: argparse.Namespace) -> bool:
    passed, output = compare(arguments, folder)
    (folder / "model.safetensors").unlink()
    print(output, flush=True)
    return passed


def write_slice(folder: Path, arguments: argparse.Namespace) -> None:
    """Each batch starts the text somewhere else, and wraps round."""
    model = samples.load(arguments.slice).to(arguments.device)
    tokens = samples.read_tokens(arguments.slice / "tokens.txt")
    folder.mkdir()
    for start in range(0, LENGTH, LENGTH // SLICE_BATCHES):
        batch = samples.batch_of(tokens.roll(-start), 1, LENGTH)
        write_reference(folder / f"{start}.safetensors", model, batch, Settings(steps=0), True)


def check_slice(folder: Path, arguments: argparse.Namespace) -> bool:
    def table(reference: Path) -> str:
        return compare(arguments, "--verbose", arguments.slice, reference)[1]

    with ThreadPoolExecutor(4) as pool:
        measures = pooled.read(pool.map(table, folder.iterdir()))
    print(*pooled.describe(f"{SLICE} against its reference", measures), "", sep="\n", flush=True)
    return all(measure.passes for measure in measures)


def main() -> int:
    names = [*RANDOM_MODELS, SLICE]
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to test_gpt2cu.")
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--slice", type=Path, default=ROOT / "build" / SLICE, help="its folder")
    parser.add_argument("--make-slice", action="store_true", help="only download and cut GPT-2")
    parser.add_argument("--layers", type=int, help="fewer layers, for a quick try")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments, flags = parser.parse_known_args()
    arguments.flags = flags
    if arguments.make_slice or (SLICE in arguments.models and not arguments.slice.exists()):
        make_slice(arguments.slice)
    if arguments.make_slice:
        return 0

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        checks = []
        for name in arguments.models:
            folder = Path(scratch) / name
            if name == SLICE:
                write_slice(folder, arguments)
            else:
                write_random(name, folder, arguments)
            torch.cuda.empty_cache()
            check = check_slice if name == SLICE else check_random
            checks.append(pool.submit(check, folder, arguments))
        return 0 if all(future.result() for future in checks) else 1


if __name__ == "__main__":
    sys.exit(main())
