"""Writes a reference state for test_gpt2 and test_gpt2cu, from any model that llmc reads."""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer

from samples import batch_of, load, random_batch
from traces import Settings, write_reference


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face folder or a hub name")
    parser.add_argument("reference", type=Path, help="the .safetensors file to write")
    parser.add_argument("--text", type=Path, help="take the batch from here, not at random")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--steps", type=int, default=Settings.steps)
    parser.add_argument("--muon", action="store_true", help="take the steps with Muon")
    parser.add_argument(
        "--autocast", action="store_true", help="hold bf16 to twice the error of bf16 autocast"
    )
    arguments = parser.parse_args()

    model = load(arguments.model).to("cuda" if torch.cuda.is_available() else "cpu")
    if arguments.text:
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        tokens = torch.tensor(tokenizer.encode(arguments.text.read_text(encoding="utf-8")))
        if len(tokens) <= arguments.batch * arguments.length:
            parser.error(f"{arguments.text} has only {len(tokens)} tokens, too few for the batch")
        batch = batch_of(tokens, arguments.batch, arguments.length)
    else:
        batch = random_batch(model.config.vocab_size, arguments.batch, arguments.length)
    settings = Settings(steps=arguments.steps, muon=arguments.muon)
    write_reference(arguments.reference, model, batch, settings, arguments.autocast)


if __name__ == "__main__":
    main()
