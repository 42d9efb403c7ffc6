"""GPT-2 124M and SmolLM2-135M from the hub. A model that cannot be downloaded is skipped."""

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from legacy_files import write_debug_state
from programs import ROOT, run
from samples import batch_of, load, read_tokens
from traces import Settings, write_reference

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def downloaded(name):
    try:
        patterns = ["*.json", "*.txt", "model.safetensors"]
        return snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"])
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def test_gpt2_gives_the_ten_losses_of_llm_c(roomy_path):
    model = load(downloaded(GPT2))
    run("bin/llmc", "convert", GPT2, roomy_path / "gpt2_124M.bin")
    batch = batch_of(read_tokens(), 4, 64)
    write_debug_state(roomy_path / "gpt2_124M_debug_state.bin", model, batch)
    report = run("test_gpt2", "--only", "references", cwd=roomy_path)
    assert "ok gpt2_124M.bin against its reference" in report
    last = [line for line in report.splitlines() if " losses " in line][-1]
    losses = [float(word) for word in last.split(" losses ")[1].split()]
    assert len(losses) == 10
    assert losses[::9] == pytest.approx([5.270009, 0.187493], abs=5e-3)


def test_smollm2_matches_in_loss_and_gradients(tmp_path):
    folder = downloaded(SMOLLM2)
    text = (ROOT / "LICENSE").read_text()
    batch = batch_of(torch.tensor(AutoTokenizer.from_pretrained(folder).encode(text)), 2, 48)
    write_reference(tmp_path / "state.safetensors", load(folder), batch, Settings(steps=2))
    assert "overall okay: 1" in run("test_gpt2", SMOLLM2, tmp_path / "state.safetensors")


@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_an_export_continues_a_prompt_as_transformers_does(name, roomy_path):
    prompt, count = "The three largest cities of Italy are Rome,", 40
    model = load(downloaded(name))
    export = roomy_path / "export"
    run("bin/llmc", "convert", name, export)
    tokenizer = AutoTokenizer.from_pretrained(export, local_files_only=True)
    inputs = tokenizer(prompt, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=count, do_sample=False)[0]
    expected = tokenizer.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    flags = ["--max-tokens", count, "--temperature", 0, "--precision", "fp32"]
    text = run("bin/llmc", "generate", "--model", export, "--prompt", prompt, *flags)
    assert len(expected) > 40
    assert text.rstrip("\n") == expected.rstrip("\n")
