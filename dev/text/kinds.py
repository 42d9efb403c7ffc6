"""Tokenizers of every kind, built with the tokenizers library, and text to test them."""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "dev/tests/fixtures/text"
SAMPLE = (FIXTURES / "sample.txt").read_text(encoding="utf-8")
MARK = "\u2581"
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN_PATTERN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*|\p{{N}}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PATTERNS = {
    "llama3": LLAMA3_PATTERN,
    "qwen": LLAMA3_PATTERN.replace("{1,3}", ""),
    "tekken": TEKKEN_PATTERN,
}
CHATML_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
LLAMA3_TOKENS = [
    f"<|{name}|>"
    for name in ("begin_of_text", "end_of_text", "start_header_id", "end_header_id", "eot_id")
]
LLAMA2_TOKENS = ["<unk>", "<s>", "</s>"]
MISTRAL_TOKENS = [*LLAMA2_TOKENS, "[INST]", "[/INST]"]
GEMMA_TOKENS = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
# Added to Gemma's vocabulary too, but as ordinary text.
GEMMA_TEXTS = ["<s>", "</s>", "\n", "\n\n", "\t", "\t\t", MARK * 2, MARK * 3]
FAMILIES = ["gpt2", "smollm2", "llama3", "qwen", "llama2", "llama2-metaspace", "tekken", "gemma"]
VARIANTS = [
    *["gpt2-prefix", "gpt2-shuffled", "qwen-stripping"],
    *["llama2-normalized", "llama2-split", "mistral"],
]


def with_bos(tokenizer: Tokenizer, bos: str) -> Any:
    return processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
    )


def rebuilt(tokenizer: Tokenizer, **model_fields: Any) -> Tokenizer:
    description = json.loads(tokenizer.to_str())
    description["model"].update(model_fields)
    return Tokenizer.from_str(json.dumps(description))


def byte_level(kind: str, texts: Sequence[str], size: int) -> Tokenizer:
    family = kind.split("-")[0]
    tokenizer = Tokenizer(models.BPE())
    steps: list[Any] = [pre.Digits(True)] if family == "smollm2" else []
    has_split = family in PATTERNS
    if has_split:
        steps.append(pre.Split(Regex(PATTERNS[family]), "isolated"))
    steps.append(pre.ByteLevel(add_prefix_space=kind == "gpt2-prefix", use_regex=not has_split))
    # Trained with no splitting, merges cross the ends of words, so a wrong end changes the ids.
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        initial_alphabet=pre.ByteLevel.alphabet(),
        max_token_length=8,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.pre_tokenizer = pre.Sequence(steps) if len(steps) > 1 else steps[0]
    tokenizer.decoder = decoders.ByteLevel()
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    if kind == "gpt2-shuffled":  # a merge may now outrank those that make its parts
        tokenizer = rebuilt(tokenizer, merges=random.Random(0).sample(merges, len(merges)))
    if family in ("llama3", "tekken"):  # some tokens are left that only ignore_merges can reach
        kept = [merge for rank, merge in enumerate(merges) if rank % 7 != 6]
        tokenizer = rebuilt(tokenizer, merges=kept, ignore_merges=True)
        tokenizer.add_special_tokens(LLAMA3_TOKENS if family == "llama3" else MISTRAL_TOKENS)
        bos = with_bos(tokenizer, LLAMA3_TOKENS[0] if family == "llama3" else "<s>")
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), bos])
    else:
        tokenizer.add_special_tokens(CHATML_TOKENS[:1] if family == "gpt2" else CHATML_TOKENS)
    if family == "qwen":
        tokenizer.normalizer = norm.NFC()
    if kind == "qwen-stripping":
        tokenizer.add_tokens(
            [
                AddedToken("<s>", lstrip=True, normalized=False),
                AddedToken("</s>", rstrip=True, normalized=False),
                AddedToken("<|im", normalized=False),
                AddedToken("<unk>", lstrip=True, rstrip=True, normalized=True),
            ]
        )
    return tokenizer


def by_characters(kind: str, texts: Sequence[str], size: int) -> Tokenizer:
    added = {"gemma": GEMMA_TOKENS + GEMMA_TEXTS, "mistral": MISTRAL_TOKENS}.get(
        kind, LLAMA2_TOKENS
    )
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.pre_tokenizer = pre.Metaspace(split=False)
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=added + [f"<0x{byte:02X}>" for byte in range(256)],
        limit_alphabet=size // 5,
        max_token_length=8,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    description = json.loads(tokenizer.to_str())
    description["pre_tokenizer"] = None
    description["added_tokens"] = [
        token
        | {"normalized": kind == "llama2-normalized"}
        | {"special": kind != "gemma" or token["content"] in GEMMA_TOKENS}
        for token in description["added_tokens"][: len(added)]
    ]
    tokenizer = Tokenizer.from_str(json.dumps(description))
    steps: list[Any] = [decoders.Replace(MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * (kind != "gemma"))
    if kind == "gemma":
        tokenizer.normalizer = norm.Replace(" ", MARK)
        tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    elif kind in ("llama2-metaspace", "mistral"):
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    elif kind == "llama2-split":
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="always", split=True)
    else:
        tokenizer.normalizer = norm.Sequence([norm.Prepend(MARK), norm.Replace(" ", MARK)])
    tokenizer.post_processor = with_bos(tokenizer, "<bos>" if kind == "gemma" else "<s>")
    return Tokenizer.from_str(tokenizer.to_str())


def build(kind: str, texts: Sequence[str], size: int) -> Tokenizer:
    if kind.startswith(("llama2", "mistral", "gemma")):
        return by_characters(kind, texts, size)
    return byte_level(kind, texts, size)


FRAGMENTS = [
    *SAMPLE.split(),
    *[" ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", " \n ", "\x0b", "\x85", "\xa0", "\u3000"] * 8,
    *["'", "'s", "'T", "'re", "'Ve", "'LL", "'l", "'\u017f", "0", "12", "!", "?!", "_", MARK] * 4,
    *["\x00", "\x1c", "\x7f", "\xad", "\u200b", "\ufeff", "\ufffd", "\U00011de0", "\U0010ffff"],
    *["e\u0301", "\u0301", "\u0323\u0307", "\u0307\u0323", "\u212b", "\u0344", "\u0958", "=\u0338"],
    *["\u1100", "\u1161", "\u11a8", "\uac00", "\u09c7\u09be", "\u0f73", "\u1e0b", "\u2000"],
    *CHATML_TOKENS,
    *LLAMA3_TOKENS,
    *MISTRAL_TOKENS,
    *GEMMA_TOKENS,
    *["/", "\n/", "A", "HTML", "aB", "\u01c5", "\u02b0", "\u0394", "\u6cb3"] * 3,
    *["<|", "<|im_", "|>", "<0x41>"],
]


def tangled_text(rng: random.Random, fragments: int) -> str:
    """Words, white space, marks and added tokens, next to each other in every order."""
    return "".join(rng.choices(FRAGMENTS, k=fragments))
