# mypy: allow-untyped-defs, allow-untyped-calls
"""What the side files change about tokenizer.json, against transformers: make test-tokenizer."""

import json
import random
import subprocess
from typing import Any

import kinds
import pytest
from test_tokenizer import LLMC, tokenize, write_rows
from transformers import AutoTokenizer

GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
WORDS = ["<a>", "<b>", "<pad>", "<img>", "the", "<|endoftext|>", "<s>", "</s>", " ", "\n", "x", "1"]


def token(content, **flags):
    return {"content": content, "normalized": False, "special": True, **flags}


def decoder(*tokens):
    """With gaps between its ids, and out of their order."""
    return {
        "added_tokens_decoder": dict(reversed([(900 + 70 * i, t) for i, t in enumerate(tokens)]))
    }


END = token("<|endoftext|>")
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
NAMED = {"pad_token": "<pad>", "image_token": "<img>", "additional_special_tokens": ["<b>", "<a>"]}
CASES: dict[str, tuple[Any, ...]] = {
    "decoder": ("gpt2", GENERIC | decoder(token("<b>"), token("the"), token("<a>", lstrip=True))),
    "changed flags": ("gpt2", GENERIC | decoder(token("<|endoftext|>", rstrip=True))),
    "named": ("gpt2", GENERIC | NAMED),
    "stripped space that is a token": (
        "gpt2",
        GENERIC | decoder(token("<a>", rstrip=True), token("\n", special=False)),
    ),
    "split": (
        "gpt2",
        GENERIC | decoder(END, token("<a>", special=False)) | {"split_special_tokens": True},
    ),
    "older files": (
        "gpt2",
        GENERIC | {"pad_token": "<img>"},
        {"added_tokens.json": {"<b>": 901, "<a>": 900}},
        {"special_tokens_map.json": {"pad_token": "<pad>"}},
    ),
    "older files beside a decoder": (
        "gpt2",
        GENERIC | decoder(END),
        {"added_tokens.json": {"<a>": 900}},
        {"special_tokens_map.json": {"pad_token": "<pad>"}},
    ),
    "prefix": ("gpt2", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
    "prefix that the class ignores": ("gpt2", GENERIC | {"add_prefix_space": True}),
    "no prefix": ("llama2-metaspace", LLAMA | {"add_prefix_space": False}),
    "first prefix": ("llama2", LLAMA | {"add_prefix_space": True, "legacy": False}),
    "legacy prefix": ("llama2-metaspace", LLAMA | {"add_prefix_space": True, "legacy": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_side_files(tmp_path, case):
    kind, config, *others = CASES[case]
    folder, export = tmp_path / "tokenizer", tmp_path / "export"
    folder.mkdir()
    (folder / "tokenizer.json").write_bytes((kinds.FIXTURES / f"{kind}.json").read_bytes())
    for files in [{"tokenizer_config.json": config | {"model_max_length": float("inf")}}, *others]:
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))
    rng = random.Random(0)
    texts = ["".join(rng.choices(WORDS, k=rng.randint(0, 6))) + "." for _ in range(1000)]
    rows = write_rows(tmp_path / "rows.jsonl", ({"text": text} for text in texts))
    model = kinds.ROOT / "dev/reference/checkpoints/llama"
    subprocess.run([LLMC, "convert", "--tokenizer", folder, model, export], check=True)

    expected = AutoTokenizer.from_pretrained(folder)(texts, add_special_tokens=False).input_ids
    lines = tokenize(export, "--ids", rows).splitlines()
    for text, line, ids in zip(texts, lines, expected, strict=True):
        assert list(map(int, line.split())) == ids, repr(text)
