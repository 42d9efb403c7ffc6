# mypy: allow-untyped-defs, allow-untyped-calls
"""bin/llmc's chats against apply_chat_template, on every template that the trl package ships.

Each gets a byte-level tokenizer whose special tokens are the markers in its text. `-s` shows the
counts. The last tests hold conversations.
"""

import array
import collections
import functools
import importlib.util
import itertools
import json
import os
import pty
import re
import signal
import subprocess
from pathlib import Path
from typing import Any

import kinds
import pytest
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

LLMC = os.environ.get("LLMC", kinds.ROOT / "bin/llmc")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
STARTS_DOCUMENT, IS_PROMPT = 1 << 31, 1 << 30
MARKER = re.compile(r"<[|\uff5c][^<>\s'\"]+>|<\w+\|>|<\w+_of_\w+>|</?think>|\[/?[A-Z_]{4,}\]")
TRL = importlib.util.find_spec("trl")
TEMPLATES = (
    sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL and TRL.origin else []
)


def says(role, content, **keys):
    return {"role": role, "content": content, **keys}


def calls(content, *arguments):
    made = [
        {"id": f"call0000{i}", "type": "function", "function": {"name": "stock", "arguments": a}}
        for i, a in enumerate(arguments)
    ]
    return says("assistant", content, tool_calls=made)


def result(i, content):
    return says("tool", content, name="stock", tool_call_id=f"call0000{i}")


PROPERTIES = {
    "item": {"type": "string", "description": 'What\'s <wanted> & "where"', "enum": ["lamp", "é"]},
    "sizes": {"type": "array", "items": {"type": "number"}, "description": "In cm"},
    "box": {"type": "object", "properties": {"tall": {"type": "boolean"}}, "required": ["tall"]},
    "limit": {"type": "integer", "default": 3, "minimum": 0.5, "nullable": True},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["item"]}
FUNCTION = {"name": "stock", "description": "Counts\nwhat is left.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
LAMPS = {"item": 'lamp\'s "é"\n', "sizes": [1.5, 1e-7, 20], "box": {"tall": True}, "limit": None}

# Every question holds "Ask", and every answer "Reply".
SYSTEM = says("system", " You're terse, in \\boxed{}.\n")
ASK, REPLY = says("user", "Ask: Québec? "), says("assistant", "Reply: oui.")
AGAIN = [says("user", "\n Ask <b>again</b>\t"), says("assistant", " Reply\n\ntwo \n")]
REASONS = says("assistant", "Reply.", reasoning_content="\nHmm.\n", thinking="Hmm.")
THINKS = says("assistant", "<think>\nHmm.\n</think>\n\nReply.")
CHATS = {
    "one turn": {"messages": [ASK, REPLY]},
    "system": {"messages": [SYSTEM, ASK, REPLY]},
    "three turns": {"messages": [ASK, REPLY, *AGAIN, ASK, REPLY]},
    "system, two turns": {"messages": [SYSTEM, ASK, REPLY, *AGAIN]},
    "reasoning": {"messages": [ASK, REASONS, AGAIN[0], REASONS]},
    "think block": {"messages": [SYSTEM, ASK, THINKS, AGAIN[0], THINKS]},
    "no thinking": {"messages": [ASK, REPLY], "chat_template_kwargs": {"enable_thinking": False}},
    "tools unused": {"messages": [SYSTEM, ASK, REPLY], "tools": TOOLS},
    "call": {
        "messages": [ASK, calls("", LAMPS), result(0, "Ask 3"), REPLY, *AGAIN],
        "tools": TOOLS,
    },
    "call last": {"messages": [SYSTEM, ASK, calls(None, LAMPS)], "tools": TOOLS},
    "two calls": {
        "messages": [ASK, calls("", LAMPS, {}), result(0, "Ask 3"), result(1, "Ask 4"), REPLY],
        "tools": TOOLS,
    },
}


def byte_tokenizer(specials):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", *specials])
    return tokenizer


@functools.cache
def renderer():
    return PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer([]), bos_token="<s>", eos_token="</s>"
    )


def render(template, row, count=None):
    """transformers' text, or the prompt for message `count`. None if it refuses the chat."""
    try:
        return renderer().apply_chat_template(
            row["messages"][:count],
            tools=row.get("tools"),
            chat_template=template,
            add_generation_prompt=count is not None,
            tokenize=False,
            **row.get("chat_template_kwargs", {}),
        )
    except Exception:  # a template raises whatever Python does
        return None


def make_model(folder, template):
    tokenizer = byte_tokenizer(sorted(set(MARKER.findall(template))))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return tokenizer


def tokenize(folder, rows):
    """Each row's words, as in a shard of examples."""
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = [LLMC, "tokenize", "--tokenizer", ".", "--out", "out/chats", "rows.jsonl"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    words = array.array("I", (folder / "out/chats_000000.bin").read_bytes()[1024:])
    starts = [at for at, word in enumerate(words) if word & STARTS_DOCUMENT]
    return [words[a:b] for a, b in itertools.pairwise([*starts, len(words)])]


def counted_runs(tokenizer, words):
    """The text, and the ranges of it that the loss counts."""
    text, runs = "", []
    for is_prompt, run in itertools.groupby(words, lambda word: word & IS_PROMPT):
        part = tokenizer.decode([word % IS_PROMPT for word in run], skip_special_tokens=False)
        if not is_prompt:
            runs.append((len(text), len(text) + len(part)))
        text += part
    return text, runs


def check_replies(template, row, text, runs):
    counted = "".join(text[start:end] for start, end in runs)
    assert "Ask" not in counted and "terse" not in counted
    assert counted.count("Reply") == text.count("Reply")
    for i, message in enumerate(row["messages"]):
        if message["role"] != "assistant" or "tool_calls" in message:
            continue
        prompt = render(template, row, i)
        if prompt and text.startswith(prompt) and "Reply" in text:
            assert len(prompt) in [start for start, _ in runs], f"the start of message {i}"


@pytest.fixture(scope="module")
def counts():
    counter: collections.Counter[str] = collections.Counter()
    yield counter
    print("\n" + ", ".join(f"{count} {what}" for what, count in counter.items()))


def test_trl_ships_the_main_families():
    if not TRL:
        pytest.skip("trl is not installed")
    names = " ".join(path.stem for path in TEMPLATES)
    for family in [
        "llama3",
        "qwen3",
        "gemma3",
        "mistral",
        "phi4",
        "smollm",
        "olmo3",
        "cohere",
        "deepseek_r1",
    ]:
        assert family in names


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_template_matches_transformers(tmp_path, counts, path):
    template = path.read_text(encoding="utf-8")
    tokenizer = make_model(tmp_path, template)
    expected = {name: text for name, row in CHATS.items() if (text := render(template, row))}
    counts["templates"] += 1
    counts["chats that transformers refuses"] += len(CHATS) - len(expected)
    documents = tokenize(tmp_path, [CHATS[name] for name in expected]) if expected else []
    for (name, wanted), words in zip(expected.items(), documents, strict=True):
        text, runs = counted_runs(tokenizer, words)
        assert text == wanted, name
        assert [word % IS_PROMPT for word in words] == tokenizer.encode(wanted).ids, name
        check_replies(template, CHATS[name], text, runs)
        counts["chats that match"] += 1


# What those templates leave untried. Each must give Jinja's text.
SNIPPETS = [
    "{{ 7 // -2 }} {{ -7 % 3 }} {{ 1 / 4 }} {{ 2 * 1.5 }} {{ 1e16 }} {{ 0.0001 }} {{ true + 1 }}",
    "{{ 1 < 2 < 2 }} {{ 1 == 1.0 }} {{ not 1 in [1] }} {{ 0 or 'a' }} {{ '' and 1 }} "
    "{{ -x.n | int }}",
    "{{ x }} {{ (1,) }} {{ () }} {{ [none, true, \"it's\", '\"\\'', '\\xa0\\t\\u00e9', nothing] }}",
    "{{ x | tojson(indent=2, sort_keys=true) }} {{ '\\u00e9\\U0001F600\\x7f' | tojson(true) }}",
    "{{ 'héllo'[1:-1] }} {{ 'héllo'[::-2] }} {{ 'é'[0] }} {{ [1, 2, 3][-9:2] }} "
    "{{ x.l.0 }} {{ 'é' | length }}",
    "{{ ' a  b c '.split(none, 1) }} {{ 'a,b,,'.split(',') }} {{ 'aXa'.replace('a', '', 1) }}",
    "{{ 'ééaé'.strip('é') }} {{ '\\x1c a\\u3000' | trim }} "
    "{{ 'ab'.endswith(('x', 'b')) }} {{ 'a' * 2 }}",
    "{{ '<' + '&' | safe }} {{ '<' ~ '&' | safe }} {{ '<a>' | e }} "
    "{{ 'aB c' | capitalize }} {{ '-'.join('ab') }}",
    "{{ x.l | sort(reverse=true) | join('+') }} {{ x.l | reverse | list }} "
    "{{ x.l | first }} {{ x.l | last }}",
    "{{ x.l | select('odd') | list }} {{ x.l | reject('in', [1]) | list }} "
    "{{ 'y' if [] | select else 'n' }}",
    "{{ [x] | map(attribute='l.1') | list }} {{ ['a', 'A'] | unique | list }} "
    "{{ {'b': 1, 'A': 2} | dictsort }}",
    "{{ x.values() | list }} {{ x.get('no') }} {{ x['items'] is defined }} "
    "{{ no | default('d') }} {{ '1.5' | int }}",
    "{% set a = 1 %}{% for i in range(3, 0, -1) %}{% set a = a + i %}"
    "{{ a }}{{ loop.revindex }}{% endfor %}{{ a }}",
    "{% for a, (b, c) in [(1, 'xy')] if a %}{{ c }}{% else %}no{% endfor %}"
    "{% for a in [] %}{% else %}no{% endfor %}",
    "{% for a in 'abc' %}{% if a == 'a' %}{% continue %}{% elif a == 'c' %}{% break %}"
    "{% endif %}{{ a }}{% endfor %}",
    "{% macro f(a, b=a) %}{{ a }}{{ b }}{{ c }}{{ f(0) if a }}{% endmacro %}"
    "{% for c in [1] %}{{ f(2) }}{% endfor %}",
    "a \n  {% if 1 %}\n b\r\n  {%+ endif +%}\n {#- c #}\n  {{ 1 -}} \n "
    "{{ {'a': {'b': 'c' \"}}\"}} }}",
]


@pytest.mark.parametrize("snippet", SNIPPETS, ids=range(len(SNIPPETS)))
def test_snippet_matches_jinja(tmp_path, snippet):
    template = snippet + "|{{ messages[-1].content }}\n"
    tokenizer = make_model(tmp_path, template)
    variables = {"x": {"n": 2.5, "l": [1, 3, 2], "e": {}}}
    row = {"messages": [ASK, REPLY], "chat_template_kwargs": variables}
    assert counted_runs(tokenizer, tokenize(tmp_path, [row])[0])[0] == render(template, row)


def converse(model, lines, *flags):
    """Types the lines, and then Ctrl-D, into llmc chat."""
    keyboard, terminal = pty.openpty()
    os.write(keyboard, "".join(f"{line}\n" for line in lines).encode() + b"\x04")
    command = [LLMC, "chat", "-e", model, "--device", "cpu", "--verbose", *flags]
    done = subprocess.run(command, stdin=terminal, capture_output=True, text=True, check=True)
    os.close(keyboard)
    os.close(terminal)
    return done


def train_one_step(folder, *flags):
    """A small model with the folder's tokenizer."""
    command = [LLMC, "train", "-e", "demo", "--tokenizer", folder, "-i", __file__]
    quickly = ["--device", "cpu", "-x", "1", "-t", "8", "-v", "0", "-s", "0"]
    subprocess.run([*command, "-o", folder / "run", *quickly, *flags], check=True)
    return folder / "run/latest"


USER_TURNS = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"


def test_named_templates_are_used_and_saved(tmp_path):
    make_model(tmp_path, "")
    turns = "{% for m in messages %}{{ m.content }}{% endfor %}</s>"
    named = {name: name + ' "é"\n' + turns for name in ("default", "tool_use", "rag")}
    theirs: Any = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    theirs.chat_template = named
    theirs.save_pretrained(tmp_path)
    assert (tmp_path / "additional_chat_templates/tool_use.jinja").exists()
    saved = train_one_step(tmp_path)
    assert PreTrainedTokenizerFast.from_pretrained(saved).chat_template == named
    copy = tmp_path / "copy"
    subprocess.run([LLMC, "convert", saved, copy], check=True)

    tool = {"type": "function", "function": {"name": "f"}}
    rows: list[Any] = [{"messages": [ASK, REPLY]}, {"messages": [ASK, REPLY], "tools": [tool]}]
    wanted = [
        theirs.apply_chat_template(row["messages"], tools=row.get("tools"))["input_ids"]
        for row in rows
    ]
    assert wanted[0] != wanted[1]
    for folder in (tmp_path, copy):
        assert [[word % IS_PROMPT for word in words] for words in tokenize(folder, rows)] == wanted


def test_the_repetition_penalty_is_that_of_transformers(tmp_path):
    make_model(tmp_path, USER_TURNS)
    folder = tmp_path / "model"
    subprocess.run([LLMC, "convert", train_one_step(tmp_path, "-l", "0"), folder], check=True)
    (folder / "generation_config.json").write_text('{"repetition_penalty": 4.0}')
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    prompt = tokenizer("Hello", return_tensors="pt")

    def theirs(**options):
        ids = model.generate(**prompt, max_new_tokens=12, **options)[0, 5:]
        return tokenizer.decode(ids) + "\n"

    assert theirs() != theirs(repetition_penalty=1.0)
    assert converse(folder, ["Hello"], "--max-tokens", "12").stdout == theirs()
    plain = converse(folder, ["Hello"], "--max-tokens", "12", "--repetition-penalty", "1")
    assert plain.stdout == theirs(repetition_penalty=1.0)


def test_ctrl_c_stops_a_reply_and_not_the_conversation(tmp_path):
    make_model(tmp_path, USER_TURNS)
    folder = tmp_path / "model"
    subprocess.run([LLMC, "convert", train_one_step(tmp_path, "-l", "0"), folder], check=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1 << 16}))
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"a\nb\n\x04")
    command = [LLMC, "chat", "-e", folder, "--device", "cpu", "--verbose"]
    endless = ["--context", "65536", "--max-tokens", "60000", "--repetition-penalty", "0.01"]
    pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, *endless], stdin=terminal, **pipes) as chat:
        assert chat.stdout and chat.stderr
        for _ in range(2):
            assert chat.stdout.read(1)
            chat.send_signal(signal.SIGINT)
            written = re.search(rb"(\d+) written", chat.stderr.readline())
            assert written and int(written[1]) < 60000
            assert chat.stdout.readline().endswith(b"\n")
        chat.communicate()
    os.close(keyboard)
    os.close(terminal)
    assert chat.returncode == 0


def test_a_full_context_forgets_the_oldest_turns(tmp_path):
    make_model(tmp_path, USER_TURNS)
    train_one_step(tmp_path)
    lines = ["aaaa", "b\\", "bb", "x" * 11, "c", "dd"]
    done = converse(tmp_path / "run", lines, "--context", "10", "--max-tokens", "1")
    turns = re.findall(r"(\d+) tokens cached, (\d+) read|(holds 10|forgotten)", done.stderr)
    assert [" ".join(turn).strip() for turn in turns] == [
        "0 4",
        "4 4",
        "holds 10",
        "8 1",
        "forgotten",
        "0 7",
    ]


def test_chat_replies_as_transformers_does_and_keeps_its_cache():
    try:
        folder = snapshot_download(
            SMOLLM2, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*"
        )
    except OSError as error:
        pytest.skip(f"{SMOLLM2} cannot be downloaded: {error}")
    questions = ["What is the capital of France?", "And of Spain?"]
    done = converse(folder, questions, "--system", "Be brief.", "--max-tokens", "16")

    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    messages, cached = [says("system", "Be brief.")], 0
    for question in questions:
        messages.append(says("user", question))
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        length = prompt.input_ids.shape[1]
        ids = model.generate(**prompt, max_new_tokens=16, do_sample=False)[0, length:]
        messages.append(says("assistant", tokenizer.decode(ids, skip_special_tokens=True)))
        assert f" {cached} tokens cached, {length - cached} read, {len(ids)} written" in done.stderr
        cached = length + len(ids) - 1
    assert done.stdout == "".join(message["content"] + "\n" for message in messages[2::2])
