"""Full-size random models, and a slice of the real GPT-2, against transformers on one GPU.

In fp32 they must match. In bf16 each output and gradient may err at most twice as much as it does
under transformers' bf16 autocast.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

import samples
from programs import ROOT
from traces import Model, Settings, write_reference

SEQUENCES, LENGTH = 2, 256
SLICE, SLICE_LAYERS, SLICE_VOCABULARY = "gpt2-slice", 2, 2048

LLAMA = samples.llama3_rope(32.0, 8192) | {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
TIED = {"tie_word_embeddings": True}
RANDOM_MODELS = {
    "llama3.2-1b": ("llama", samples.shape(128256, 16, 2048, (32, 8), 8192, **LLAMA, **TIED)),
    "qwen2.5-0.5b": (
        "qwen2",
        samples.shape(151936, 24, 896, (14, 2), 4864, rope_theta=1e6, **TIED),
    ),
    "gpt2-124m": ("gpt2", {}),
}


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


def prepare(name: str, arguments: argparse.Namespace) -> tuple[Model, Tensor]:
    if name == SLICE:
        tokens = samples.read_tokens(arguments.slice / "tokens.txt")
        return samples.load(arguments.slice).to(arguments.device), samples.batch_of(
            tokens, 1, LENGTH
        )
    family, config = RANDOM_MODELS[name]
    if arguments.layers:
        config = config | {"num_hidden_layers": arguments.layers}
    with torch.device(arguments.device):
        model = samples.random_model(family, config, lively=False)
    return model, samples.random_batch(model.config.vocab_size, SEQUENCES, LENGTH)


def check(program: str, folder: Path, flags: list[str]) -> bool:
    command = [str(ROOT / program), *flags, str(folder)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    (folder / "model.safetensors").unlink()
    print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    names = [*RANDOM_MODELS, SLICE]
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to test_gpt2cu.")
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--slice", type=Path, default=ROOT / "build" / SLICE, help="its folder")
    parser.add_argument("--make-slice", action="store_true", help="only download and cut GPT-2")
    parser.add_argument("--layers", type=int, help="fewer layers, for a quick try")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments, flags = parser.parse_known_args()
    if arguments.make_slice or (SLICE in arguments.models and not arguments.slice.exists()):
        make_slice(arguments.slice)
    if arguments.make_slice:
        return 0

    program = "test_gpt2cu" if arguments.device == "cuda" else "test_gpt2"
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        checks = []
        for name in arguments.models:
            folder = Path(scratch) / name
            model, batch = prepare(name, arguments)
            samples.save_in_bf16(model, folder)
            write_reference(folder / "reference.safetensors", model, batch, Settings(steps=0), True)
            del model
            torch.cuda.empty_cache()
            checks.append(pool.submit(check, program, folder, flags))
        return 0 if all(future.result() for future in checks) else 1


if __name__ == "__main__":
    sys.exit(main())
