"""Small random models of every family against transformers, and their exports back in it."""

import json
import logging
import re
import warnings

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from legacy_files import write_debug_state, write_header, write_model, write_values
from programs import ROOT, run
from samples import llama3_rope, load, random_batch, random_model, shape, with_vision_tower
from traces import Settings, write_reference

GPT2 = {"vocab_size": 257, "n_positions": 48, "n_layer": 3, "n_embd": 36, "n_head": 3}
TIED = {"tie_word_embeddings": True}
SLIDES = {"use_sliding_window": True, "sliding_window": 9}
MIXED = {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
OWN_YARN = {"beta_fast": 16.0, "beta_slow": 2.0, "attention_factor": 1.3}
GEMMA = shape(257, 3, 40, (4, 2), 90, head_dim=16, query_pre_attn_scalar=10, sliding_window=9)
GEMMA |= {"sliding_window_pattern": 2, "rope_local_base_freq": 500.0} | LINEAR


def yarn(**more):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    return {"max_position_embeddings": 2048, "rope_scaling": scaling | more}


# Where heads = KV heads squared, a wrong grouping of heads can go unseen: hence 14 / 2 and 32 / 4.
MODELS = {
    "gpt2": ("gpt2", GPT2),
    "gpt2-untied": ("gpt2", GPT2 | {"tie_word_embeddings": False, "n_inner": 50}),
    "llama2": ("llama", shape(211, 2, 48, (4, 4), 70)),
    "llama-32-over-4": ("llama", shape(211, 2, 128, (32, 4), 70)),
    "llama-biased": ("llama", shape(211, 2, 48, (6, 2), 70, attention_bias=True)),
    "llama3.2": ("llama", shape(512, 2, 128, (2, 1), 70, **llama3_rope(32.0, 8192), **TIED)),
    "smollm2": ("llama", shape(300, 3, 72, (9, 3), 96, rope_theta=100000, **TIED)),
    "qwen2-14-over-2": ("qwen2", shape(257, 2, 112, (14, 2), 90, rope_theta=1e6, **TIED)),
    "qwen3": ("qwen3", shape(257, 2, 40, (4, 2), 90, head_dim=128)),
    "qwen2-yarn": ("qwen2", shape(257, 2, 96, (3, 1), 90, max_window_layers=1, **SLIDES, **yarn())),
    "qwen3-window": ("qwen3", shape(257, 3, 40, (4, 2), 90, head_dim=16, **SLIDES, **MIXED)),
    "llama-linear": ("llama", shape(211, 2, 48, (6, 2), 70, **LINEAR)),
    "mistral": ("mistral", shape(211, 2, 48, (6, 2), 70, head_dim=16, sliding_window=9)),
    "mistral-no-window": ("mistral", shape(211, 2, 48, (6, 2), 70, sliding_window=None)),
    "ministral": (
        "ministral",
        shape(211, 3, 48, (6, 2), 70, head_dim=8, sliding_window=9, **MIXED),
    ),
    "smollm3": ("smollm3", shape(300, 5, 48, (3, 1), 64, **SLIDES, **yarn(**OWN_YARN))),
    "gemma3": ("gemma3_text", GEMMA),
    "gemma3-capped": (
        "gemma3_text",
        GEMMA
        | {
            "final_logit_softcapping": 3.0,
            "sliding_window_pattern": 1,
            "attention_bias": True,
            "tie_word_embeddings": False,
        },
    ),
}
MODELS["llama3.2"][1]["max_position_embeddings"] = 131072
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def saved(name, folder, dtype=torch.float32, **options):
    random_model(*MODELS[name]).to(dtype).save_pretrained(folder, **options)
    return folder


def check_parity(folder, length=40, steps=5, muon=False):
    model = load(folder)
    batch = random_batch(model.config.vocab_size, 2, length)
    settings = Settings(steps=steps, learning_rate=1e-3, muon=muon)
    write_reference(folder / "reference.safetensors", model, batch, settings)
    assert "overall okay: 1" in run("test_gpt2", folder)


def stored_tensors(folder):
    files = folder.glob("model*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def assert_same_tensors(first, second):
    torch.testing.assert_close(stored_tensors(first), stored_tensors(second), rtol=0, atol=0)


def load_without_warning(folder, caplog):
    logger = logging.getLogger("transformers")
    logger.addHandler(caplog.handler)
    caplog.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    logger.removeHandler(caplog.handler)
    assert not caplog.records
    assert not any(report.values())
    return model


@pytest.mark.parametrize("name", MODELS)
def test_five_steps_match(name, tmp_path):
    check_parity(saved(name, tmp_path))


@pytest.mark.parametrize(
    "name", ["gpt2", "llama2", "qwen2-14-over-2", "qwen3", "mistral", "smollm3", "gemma3"]
)
def test_four_steps_of_muon_match(name, tmp_path):
    # With fewer tokens than channels, PyTorch's bf16 noise would fill the gradient's null space.
    check_parity(saved(name, tmp_path), length=48 if name == "gpt2" else 256, steps=4, muon=True)


def test_muon_differs_from_pytorch_by_its_bf16_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    folder, reference = ROOT / "dev/reference/checkpoints/gpt2", tmp_path / "muon.safetensors"
    settings = Settings(steps=4, learning_rate=1e-3, epsilon=1e-4, muon=True)
    write_reference(reference, load(folder), random_batch(67, 2, 136), settings)
    errors = re.findall(r"update\S+ +(\S+) /", run("test_gpt2", folder, reference))
    assert max(map(float, errors)) < 1e-3


def test_llama3_rope_holds_at_512_positions(tmp_path):
    check_parity(saved("llama3.2", tmp_path), length=512, steps=1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["gpt2", "qwen2-14-over-2"])
def test_shards_of_each_type_load(name, dtype, tmp_path):
    source = saved(name, tmp_path / "source", dtype, max_shard_size="20KB")
    assert len(list(source.glob("model-*.safetensors"))) > 2
    check_parity(source, steps=0)
    run("bin/llmc", "convert", source, tmp_path / "export")
    assert_same_tensors(source, tmp_path / "export")


@pytest.mark.parametrize("name", MODELS)
def test_export_loads_in_transformers(name, tmp_path, caplog):
    source, export = saved(name, tmp_path / "source"), tmp_path / "export"
    run("bin/llmc", "convert", source, export)
    assert_same_tensors(source, export)
    ours, theirs = load_without_warning(export, caplog), load(source)
    is_tied = ours.lm_head.weight is ours.get_input_embeddings().weight
    assert is_tied == theirs.config.tie_word_embeddings
    tokens = random_batch(200, 1, 40)[0]
    assert torch.equal(ours(tokens).logits, theirs(tokens).logits)


@pytest.mark.parametrize(
    ("name", "recipe"), [("qwen3", "fast"), ("smollm3", "none"), ("gemma3", "none")]
)
def test_a_trained_checkpoint_scores_alike_in_transformers(name, recipe, tmp_path, caplog):
    source, text, out = saved(name, tmp_path / "source"), tmp_path / "text.txt", tmp_path / "run"
    text.write_bytes((ROOT / "LICENSE").read_bytes() * 4)
    flags = ["-b", 2, "-t", 32, "-x", 3, "-s", 0, "-l", 1e-2, "--recipe", recipe]
    run("bin/llmc", "train", "-e", source / "config.json", "-i", text, "-o", out, *flags)
    load_without_warning(out / "step_00000003", caplog)
    check_parity(out / "step_00000003", steps=0)


def test_config_of_transformers_4(tmp_path):
    folder = saved("llama3.2", tmp_path)
    check_parity(folder, length=256, steps=0)
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": int(rope.pop("rope_theta")), "torch_dtype": config.pop("dtype")}
    config["rope_scaling"] = {"type": rope.pop("rope_type")} | rope
    del config["head_dim"]
    (folder / "config.json").write_text(json.dumps(config))
    run("test_gpt2", folder)


@pytest.mark.parametrize(
    ("name", "derived"),
    [
        ("gemma3", ["layer_types", "_sliding_window_pattern"]),
        ("smollm3", ["layer_types", "no_rope_layers"]),
        ("qwen2-yarn", ["layer_types"]),
    ],
)
def test_a_config_may_give_rules_in_place_of_lists(name, derived, tmp_path):
    check_parity(saved(name, tmp_path), steps=0)
    config = json.loads((tmp_path / "config.json").read_text()) | MODELS[name][1]
    for key in [*derived, "rope_parameters"]:
        del config[key]
    (tmp_path / "config.json").write_text(json.dumps(config))
    run("test_gpt2", tmp_path)


@pytest.mark.parametrize("original_names", [True, False])
def test_gemma_comes_out_from_beside_its_vision_tower(original_names, tmp_path, caplog):
    whole, source, export = with_vision_tower(GEMMA), tmp_path / "source", tmp_path / "export"
    whole.save_pretrained(source, save_original_format=original_names)
    run("bin/llmc", "convert", source, export)
    tokens = random_batch(200, 1, 40)[0]
    assert torch.equal(load_without_warning(export, caplog)(tokens).logits, whole(tokens).logits)


@pytest.mark.parametrize("name", ["mistral", "smollm3", "gemma3"])
def test_generation_goes_past_the_window(name, tmp_path):
    family, config = MODELS[name]
    model = random_model(family, config | {"tie_word_embeddings": False, "eos_token_id": None})
    model.save_pretrained(tmp_path)
    theirs = model.generate(torch.tensor([[1]]), max_new_tokens=30, do_sample=False)[0, 1:]
    flags = ["--prompt", "", "--temperature", 0, "--max-tokens", 30, "--device", "cpu"]
    assert run("bin/llmc", "generate", "-e", tmp_path, *flags).split() == [
        *map(str, theirs.tolist())
    ]
    assert len(theirs.unique()) > 9


@pytest.mark.parametrize("keep_embedding", [True, False])
def test_a_tied_head_may_be_stored(keep_embedding, tmp_path):
    check_parity(saved("smollm2", tmp_path), steps=0)
    tensors = {name: tensor.clone() for name, tensor in stored_tensors(tmp_path).items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    if not keep_embedding:
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    run("test_gpt2", tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("vocabulary", [512, 50257])
def test_llm_c_files_convert_both_ways(vocabulary, dtype, tmp_path, caplog):
    model = random_model("gpt2", GPT2 | {"vocab_size": vocabulary})
    write_model(tmp_path / "theirs.bin", model, dtype)
    write_debug_state(tmp_path / "state.bin", model, random_batch(vocabulary, 2, 16))
    run("test_gpt2", "theirs.bin", "state.bin", cwd=tmp_path)

    model.to(dtype).save_pretrained(tmp_path / "source")
    run("bin/llmc", "convert", "source", "ours.bin", cwd=tmp_path)
    assert (tmp_path / "ours.bin").read_bytes() == (tmp_path / "theirs.bin").read_bytes()
    run("bin/llmc", "convert", "theirs.bin", "export", cwd=tmp_path)
    assert_same_tensors(tmp_path / "source", tmp_path / "export")
    assert load_without_warning(tmp_path / "export", caplog).dtype == dtype


def test_a_tensor_over_2_gib_converts(roomy_path):
    vocabulary, width = 2**22 + 128, 128
    rest = 3 * width + 12 * width**2 + 13 * width
    last_row, others = torch.arange(float(width)), torch.arange(float(rest))
    with (roomy_path / "wide.bin").open("wb") as file:
        write_header(file, 20240326, 3, 1, vocabulary, 1, 2, width, vocabulary)
        file.seek(1024 + 4 * width * (vocabulary - 1))
        write_values(file, torch.cat([last_row, others]))
    run("bin/llmc", "convert", "wide.bin", "export", cwd=roomy_path)
    with safe_open(roomy_path / "export" / "model.safetensors", "pt") as export:
        assert torch.equal(export.get_slice("transformer.wte.weight")[vocabulary - 1], last_row)
        assert torch.equal(export.get_tensor("transformer.ln_f.bias"), others[-width:])
