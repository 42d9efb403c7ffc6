# mypy: allow-untyped-defs, allow-untyped-calls
"""bin/llmc tokenize against the tokenizers library and transformers: make test-tokenizer."""

import array
import functools
import json
import os
import random
import shutil
import subprocess
import unicodedata
from importlib import resources
from pathlib import Path
from typing import Any

import kinds
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

LLMC = os.environ.get("LLMC", kinds.ROOT / "bin/llmc")
GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
EVERY_KIND = [GPT2, SMOLLM2, SMOLLM3, *kinds.FAMILIES, *kinds.VARIANTS]
SOURCES = [path.read_text(encoding="utf-8") for path in sorted(kinds.ROOT.glob("llmc/*/*.h"))]
CHARACTERS = [chr(c) for c in range(0x110000) if not 0xD800 <= c < 0xE000]
STARTS_DOCUMENT, IS_PROMPT = 1 << 31, 1 << 30


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    rng = random.Random(0)
    training = [line for text in SOURCES for line in text.splitlines(keepends=True)]
    training += [kinds.tangled_text(rng, 20) for _ in range(1500)]

    @functools.cache
    def make(kind):
        if "/" in kind:
            try:
                hf_hub_download(kind, "tokenizer_config.json")
                if kind == SMOLLM3:
                    hf_hub_download(kind, "chat_template.jinja")
                return Path(hf_hub_download(kind, "tokenizer.json")).parent
            except OSError as error:
                pytest.skip(f"{kind} cannot be downloaded: {error}")
        folder = tmp_path_factory.mktemp(kind)
        kinds.build(kind, training, 6000).save(str(folder / "tokenizer.json"))
        return folder

    return make


def tokenize(folder, *arguments):
    command = [LLMC, "tokenize", "--tokenizer", folder, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def assert_same_ids(folder, path, texts):
    library = Tokenizer.from_file(str(folder / "tokenizer.json"))
    encodings = library.encode_batch_fast(texts, add_special_tokens=False)
    expected = [encoding.ids for encoding in encodings if encoding.ids]
    lines = tokenize(folder, "--ids", path).splitlines()
    for line, theirs in zip(lines, expected, strict=True):
        ours = list(map(int, line.split()))
        if ours != theirs:
            at = len(os.path.commonprefix([ours, theirs]))
            near = slice(max(at - 3, 0), at + 5)
            shown = [[library.id_to_token(i) for i in ids[near]] for ids in (ours, theirs)]
            pytest.fail(f"at token {at}, llmc gives {shown[0]} and the library {shown[1]}")


def assert_same_rows(folder, tmp_path, texts):
    path = write_rows(tmp_path / "rows.jsonl", ({"text": text} for text in texts))
    assert_same_ids(folder, path, texts)


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_prose_code_and_tangled_text(folder_of, tmp_path, kind):
    rng = random.Random(2)
    tangled = [kinds.tangled_text(rng, rng.randint(1, 12)) for _ in range(10000)]
    assert_same_rows(folder_of(kind), tmp_path, [kinds.SAMPLE, *SOURCES, *tangled])


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_one_document_cut_between_threads(folder_of, tmp_path, kind):
    text = "start" + kinds.tangled_text(random.Random(3), 250000).replace("\0", "")
    path = tmp_path / "long.txt"
    path.write_bytes(text.encode())
    assert_same_ids(folder_of(kind), path, [text])


@pytest.mark.parametrize(
    "kind", [GPT2, SMOLLM2, "llama3", "llama2", "tekken", "gemma", "gpt2-shuffled"]
)
def test_long_words(folder_of, tmp_path, kind):
    rng = random.Random(4)
    words = [
        "".join(rng.choices(letters, k=70000))
        for letters in ("ab", "etaoinshr", "-=", "河水", "A河")
    ]
    runs = [character * 70001 for character in "a \n-0é"]
    assert_same_rows(folder_of(kind), tmp_path, words + runs)


@pytest.mark.parametrize("kind", ["smollm2", "qwen", "tekken"])
def test_every_character(tmp_path, kind):
    """With merges between a probe and every byte, the ids show which class a character is in."""
    description = json.loads(kinds.build(kind, [], 256).to_str())
    vocab = description["model"]["vocab"]
    merges = [[probe, byte] for probe in "a1!" for byte in vocab]
    merges += [[byte, "A"] for byte in vocab if byte not in "a1!"]
    vocab.update({"".join(merge): 256 + rank for rank, merge in enumerate(merges)})
    description["model"]["merges"], description["added_tokens"] = merges, []
    description["post_processor"] = None
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    used = [c for c in CHARACTERS if ord(c) < 0x34000 or 0xE0000 <= ord(c) < 0xE0200]
    blocks = [used[at : at + 256] for at in range(0, len(used), 256)]
    assert_same_rows(tmp_path, tmp_path, ["".join(f"a{c}!{c}A" for c in b) for b in blocks])


def test_nfc(folder_of, tmp_path):
    rng = random.Random(5)
    composite = [c for c in CHARACTERS if unicodedata.normalize("NFD", c) != c]
    parts = [unicodedata.normalize("NFD", c) for c in composite]
    marks = [c for c in CHARACTERS if unicodedata.combining(c)]
    pool = [c for c in composite if not "\uac20" < c < "\ud7a0"] + marks
    pool += [c for text in parts[:1500] for c in text]
    mixed = ["".join(rng.choices(pool, k=40)) for _ in range(5000)]
    ordered = [f"a\u0345{mark}\u0334\u0301" for mark in marks]
    texts = composite + parts + mixed + ordered + ["e" + "\u0301\u0323" * 50000]
    assert_same_rows(folder_of("qwen"), tmp_path, texts)


@pytest.mark.parametrize("kind", ["gemma", "mistral", "llama2", "tekken"])
def test_decoding(folder_of, tmp_path, kind):
    folder = folder_of(kind)
    text = " start" + kinds.tangled_text(random.Random(6), 5000).replace("<s>", "")  # one document
    tokenize(folder, "--out", tmp_path / "a", write_rows(tmp_path / "a.jsonl", [{"text": text}]))
    library = Tokenizer.from_file(str(folder / "tokenizer.json"))
    bos, *ids = library.encode(text).ids
    expected = library.id_to_token(bos) + library.decode(ids, skip_special_tokens=False)
    assert tokenize(folder, "--decode", tmp_path / "a_000000.bin").decode() == expected


CHATS = [
    [("user", "Where is the mill?"), ("assistant", "By the river.")],
    [
        ("system", "Be brief. "),
        ("user", " 2 + 2?\n"),
        ("assistant", "4"),
        ("user", "In Greek?"),
        ("assistant", "Τέσσερα 🙂\n"),
    ],
]
# For each kind: what the loss counts of a reply; then, unless the kind has its own, the template of
# trl's that it gets, with its BOS and EOS.
FORMATS: dict[str, tuple[Any, ...]] = {
    SMOLLM2: (lambda reply: reply + "<|im_end|>",),
    SMOLLM3: (lambda reply: reply + "<|im_end|>",),
    "llama3": (lambda reply: reply.strip() + "<|eot_id|>", "llama3", *kinds.LLAMA3_TOKENS[:2]),
    "gemma": (lambda reply: reply.strip() + "<end_of_turn>", "gemma3", "<bos>", "<eos>"),
    "llama2": (lambda reply: f" {reply}</s>", "mistral", "<s>", "</s>"),
    "mistral": (lambda reply: f" {reply}</s>", "mistral", "<s>", "</s>"),
    "tekken": (lambda reply: reply + "</s>", "mistral_medium_3_5", "<s>", "</s>"),
}


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("chat", CHATS)
def test_messages_match_transformers(folder_of, tmp_path, kind, chat):
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    folder = folder_of(kind)
    counted_of, *settings = FORMATS[kind]
    if settings:
        name, bos, eos = settings
        template = resources.files(pytest.importorskip("trl")) / f"chat_templates/{name}.jinja"
        made = PreTrainedTokenizerFast(
            tokenizer_file=str(folder / "tokenizer.json"),
            bos_token=bos,
            eos_token=eos,
            chat_template=template.read_text(encoding="utf-8"),
        )
        made.save_pretrained(folder := tmp_path / "saved")
    library = AutoTokenizer.from_pretrained(folder)
    messages = [{"role": role, "content": content} for role, content in chat]
    rows = write_rows(tmp_path / "chat.jsonl", [{"messages": messages}])
    tokenize(folder, "--out", tmp_path / "chat", rows)
    words = array.array("I", (tmp_path / "chat_000000.bin").read_bytes()[1024:])
    text = library.apply_chat_template(messages, tokenize=False)
    # transformers 5 rebuilds SmolLM2's tokenizer without its Digits step, so the file decides.
    encoder = Tokenizer.from_file(str(folder / "tokenizer.json"))
    expected = encoder.encode(text, add_special_tokens=False).ids
    assert [word % IS_PROMPT for word in words] == expected
    assert [at for at, word in enumerate(words) if word & STARTS_DOCUMENT] == [0]
    counted = [words[0] % IS_PROMPT, *(word for word in words if not word & IS_PROMPT)]
    replies = "".join(counted_of(content) for role, content in chat if role == "assistant")
    # The first token goes in front, since a decoder may strip the text's first space.
    decode = functools.partial(encoder.decode, skip_special_tokens=False)
    assert decode(counted) == decode(counted[:1]) + replies


def test_transformers_loads_the_byte_tokenizer(tmp_path):
    from transformers import AutoTokenizer

    program = Path(os.environ.get("BUILD", kinds.ROOT / "build")) / "tests/test_tokenizer"
    subprocess.run([program, tmp_path], check=True)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    library = AutoTokenizer.from_pretrained(tmp_path)
    ids = library.encode(kinds.SAMPLE)
    assert ids == list(kinds.SAMPLE.encode())
    assert library.decode(ids) == kinds.SAMPLE
    assert (len(library), library.eos_token_id) == (257, 256)


@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "llama3", "llama2", "qwen", "tekken", "gemma"])
def test_transformers_loads_another_familys_tokenizer_from_an_export(tmp_path, kind, has_config):
    """GPT-2's own tokenizer_config.json names no class, and a lone tokenizer.json has none."""
    from transformers import AutoTokenizer

    file = shutil.copy(kinds.FIXTURES / f"{kind}.json", tmp_path / "tokenizer.json")
    if has_config:
        (tmp_path / "tokenizer_config.json").write_text('{"model_max_length": 4096}')
    model = kinds.ROOT / "dev/reference/checkpoints" / ("llama" if kind == "gpt2" else "gpt2")
    subprocess.run([LLMC, "convert", "--tokenizer", file, model, tmp_path / "export"], check=True)
    loaded = AutoTokenizer.from_pretrained(tmp_path / "export")
    assert loaded.encode(kinds.SAMPLE) == Tokenizer.from_file(str(file)).encode(kinds.SAMPLE).ids
    assert loaded.eos_token
    assert (loaded.model_max_length == 4096) == has_config
