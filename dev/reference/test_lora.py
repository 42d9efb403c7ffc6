"""LoRA against PEFT, in both directions, and NF4 against bitsandbytes."""

import json
import struct
import warnings
from functools import partial
from pathlib import Path

import bitsandbytes.functional as bnb
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoModelForCausalLM

from programs import run
from samples import load, random_model, shape, with_vision_tower

GPT2 = {"vocab_size": 257, "n_positions": 48, "n_layer": 2, "n_embd": 36, "n_head": 3}
MODELS = {
    "gpt2": GPT2 | {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "llama": shape(257, 2, 48, (6, 2), 70),
    "qwen2": shape(257, 2, 56, (14, 2), 400, tie_word_embeddings=True),
    "qwen3": shape(257, 2, 40, (4, 2), 90, head_dim=16),
    "mistral": shape(257, 2, 48, (6, 2), 70, sliding_window=9),
    "smollm3": shape(257, 2, 48, (6, 2), 70, no_rope_layer_interval=2),
    "gemma3_text": shape(
        257, 2, 40, (4, 2), 90, head_dim=16, sliding_window=9, sliding_window_pattern=2
    ),
}
LENGTH = 40
TOKENS = torch.randint(256, (1, LENGTH + 1), generator=torch.Generator().manual_seed(1))


@pytest.fixture(autouse=True)
def shard(tmp_path, monkeypatch):
    """One sequence, so that every step sees the same batch."""
    monkeypatch.chdir(tmp_path)
    header = struct.pack("<3i", 20240520, 1, LENGTH + 1).ljust(1024, b"\0")
    (tmp_path / "tokens.bin").write_bytes(header + TOKENS.short().numpy().tobytes())


def save_base(family):
    if family == "gemma3":
        with_vision_tower(MODELS["gemma3_text"]).save_pretrained("base")
    else:
        random_model(family, MODELS[family]).save_pretrained("base")


def save_adapter(family, **settings):
    """With a B that is not zero."""
    save_base(family)
    config = peft.LoraConfig(fan_in_fan_out=family == "gpt2", **settings)
    model = peft.get_peft_model(load("base"), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            parameter.data.normal_(0, 0.05 if "lora_B" in name else 0.01)
    model.save_pretrained("adapter")
    return model


def loss_of(model):
    return functional.cross_entropy(model(TOKENS[:, :-1]).logits[0], TOKENS[0, 1:])


def evaluate(name, *flags, status=0):
    output = run(
        "bin/llmc",
        "eval",
        "-e",
        name,
        "-i",
        "tokens.bin",
        "-t",
        LENGTH,
        "--json",
        "--device",
        "cpu",
        *flags,
        status=status,
    )
    return output if status else json.loads(output)["loss"]


def train(name, *flags):
    """The losses of five steps, whose checkpoint is run/latest."""
    common = f"-i tokens.bin -j tokens.bin -a 1 -b 1 -t {LENGTH} -x 5 -v 0 -s 0 -o run --device cpu"
    run("bin/llmc", "train", "-e", name, *common.split(), "-l", 3e-3, "-c", 0.1, *flags)
    with open("run/metrics.jsonl") as lines:
        return [row["loss"] for row in map(json.loads, lines) if row["event"] == "train"]


def sum_tied_gradients(model):
    """PEFT's tied head has parameters of its own on the embedding's storage, so an optimizer would
    step that twice."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    for kept, shared in (
        (embedding.lora_embedding_A["default"], head.lora_B["default"].weight),
        (embedding.lora_embedding_B["default"], head.lora_A["default"].weight),
    ):
        kept.grad += shared.grad.T
        shared.grad = None


def train_in_peft(model, muon=False):
    trained = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
    in_muon = [trained.pop(name) for name in list(trained) if muon and ".layers." in name]
    optimizers = [torch.optim.AdamW(trained.values(), 3e-3, betas=(0.9, 0.95), weight_decay=0.1)]
    if muon:
        optimizers.append(torch.optim.Muon(in_muon, 3e-3, 0.1, adjust_lr_fn="match_rms_adamw"))
    losses = []
    for _ in range(5):
        model.zero_grad()
        losses.append((loss := loss_of(model)).item())
        loss.backward()
        if model.peft_config["default"].ensure_weight_tying:
            sum_tied_gradients(model)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
    assert losses[-1] < losses[0] - 0.05
    return losses


def load_in_peft(folder):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        # These two come of the targets alone, so PEFT's own files get them too.
        warnings.filterwarnings("ignore", ".*`ensure_weight_tying` is not set")
        warnings.filterwarnings("ignore", "fan_in_fan_out is set to True but")
        config = peft.PeftConfig.from_pretrained(folder)
        return peft.PeftModel.from_pretrained(load(config.base_model_name_or_path), folder)


@pytest.mark.parametrize(
    ("family", "recompute", "settings"),
    [
        ("gpt2", 1, {"r": 4, "target_modules": "all-linear"}),
        ("gpt2", 0, {"r": 1, "lora_alpha": 5, "target_modules": ["c_attn", "mlp.c_proj"]}),
        ("llama", 3, {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}),
        ("llama", 1, {}),
        ("qwen2", 2, {"r": 3, "use_rslora": True, "target_modules": r".*\.(k|up|down)_proj"}),
        ("qwen3", 0, {"r": 50, "target_modules": "all-linear", "exclude_modules": ["k_proj"]}),
        ("mistral", 0, {"target_modules": "all-linear"}),
        ("smollm3", 1, {"target_modules": "all-linear"}),
        ("gemma3_text", 3, {"target_modules": "all-linear"}),
        ("gemma3", 0, {"target_modules": r".*language_model.*\.(q|down)_proj"}),
        ("llama", 1, {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": 1}),
        ("llama", 3, {"target_modules": r".*(0.self_attn.[kv]|1.self_attn.q|0.mlp.down)_proj"}),
        ("qwen3", 0, {"target_modules": "all-linear", "exclude_modules": r".*\.1\..*[kp]_proj"}),
        ("llama", 0, {"target_modules": ["model.layers.0.mlp.gate_proj", "lm_head"]}),
        ("llama", 2, {"r": 5, "target_modules": ["embed_tokens", "v_proj"]}),
        ("qwen2", 1, {"lora_alpha": 20, "target_modules": ["embed_tokens", "lm_head"]}),
        ("qwen2", 0, {"target_modules": ["lm_head", "o_proj"], "ensure_weight_tying": True}),
        ("gemma3_text", 1, {"target_modules": ["embed_tokens", "lm_head", "down_proj"]}),
        ("gpt2", 3, {"target_modules": ["wte", "h.1.attn.c_attn", "lm_head"]}),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_five_steps_from_pefts_adapter_match(family, recompute, settings):
    theirs = save_adapter(family, **settings)
    assert abs(loss_of(load("base")).item() - loss_of(theirs).item()) > 1e-3
    assert evaluate("adapter") == pytest.approx(loss_of(theirs).item(), abs=2e-5)
    assert train("adapter", "-r", recompute) == pytest.approx(train_in_peft(theirs), abs=1e-4)
    assert loss_of(load_in_peft("run/latest")).item() == pytest.approx(
        loss_of(theirs).item(), abs=1e-4
    )
    run("bin/llmc", "convert", "run", "merged")
    assert loss_of(load("merged")).item() == pytest.approx(loss_of(theirs).item(), abs=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_adapters_that_are_read_in_several_pieces_merge_as_pefts(monkeypatch):
    monkeypatch.setitem(MODELS, "llama", shape(45000, 1, 24, (2, 2), 8))
    theirs = save_adapter("llama", r=25, target_modules=["embed_tokens", "lm_head"])
    run("bin/llmc", "convert", "adapter", "merged")
    torch.testing.assert_close(load("merged").state_dict(), theirs.merge_and_unload().state_dict())


@pytest.mark.filterwarnings("ignore")
def test_muon_on_each_a_and_b_matches_pytorchs():
    """PyTorch orthogonalizes in bf16. The head's adapter has AdamW."""
    theirs = save_adapter("llama", target_modules=r"lm_head|.*\.(k|v|gate|down)_proj")
    losses = train("adapter", "--optimizer", "muon")
    assert losses == pytest.approx(train_in_peft(theirs, muon=True), abs=3e-3)
    start, ours = (load_file(f"{at}/adapter_model.safetensors") for at in ("adapter", "run/latest"))
    for name, tensor in peft.get_peft_model_state_dict(theirs).items():
        if "lora_" in name:
            assert (ours[name] - tensor).norm() < 0.06 * (start[name] - tensor).norm()


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gpt2", "attn.c_proj,c_fc"),
        ("qwen2", "all-linear"),
        ("llama", "v_proj,up_proj"),
        ("gemma3", "all-linear"),
        ("llama", "layers.1.*,0.mlp.up_proj,lm_head,embed_tokens"),
        ("qwen2", "all-linear,lm_head,embed_tokens"),
    ],
)
def test_a_new_adapter_loads_in_peft_and_merges(family, targets):
    save_base(family)
    losses = train("base", "--lora-rank", 6, "--lora-targets", targets)
    assert losses[0] == pytest.approx(loss_of(load("base")).item(), abs=2e-5)
    ours = load_in_peft("run/latest")
    assert ours.peft_config["default"].lora_alpha == 12
    assert loss_of(ours).item() < losses[0] - 0.02
    for model in (ours, AutoModelForCausalLM.from_pretrained("run/latest")):
        assert evaluate("run") == pytest.approx(loss_of(model).item(), abs=2e-5)
    run("bin/llmc", "convert", "run", "merged")
    assert loss_of(load("merged")).item() == pytest.approx(loss_of(ours).item(), abs=2e-5)
    assert load("merged").config.tie_word_embeddings == load("base").config.tie_word_embeddings
    if not ours.peft_config["default"].ensure_weight_tying:  # where PEFT would add it twice
        merged = ours.merge_and_unload()
        if family == "gemma3":
            merged.model = merged.model.language_model
        torch.testing.assert_close(load("merged").state_dict(), merged.state_dict())


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        ({"alpha_pattern": {"q_proj": 2}}, "alpha_pattern"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, '"bias"'),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_other_computations_are_refused_by_name(settings, named):
    save_adapter("llama", **settings)
    assert named in evaluate("adapter", status=1)


@pytest.mark.filterwarnings("ignore")
def test_tensors_that_disagree_with_the_config_or_the_base_are_refused_by_name():
    save_adapter("gpt2", target_modules=["wpe", "c_fc"])
    assert "wpe.lora_embedding_A" in evaluate("adapter", status=1)
    save_adapter("llama", target_modules=["q_proj", "lm_head"])
    path = Path("adapter/adapter_config.json")
    config = json.loads(path.read_text())
    for change, named in [
        ({"exclude_modules": ["1.self_attn.q_proj"]}, "layers.1.self_attn.q_proj.lora_A"),
        ({"target_modules": ["q_proj", "lm_head", "up_proj"]}, "layers.0.mlp.up_proj.lora_A"),
    ]:
        path.write_text(json.dumps(config | change))
        assert named in evaluate("adapter", status=1)
    path.write_text(json.dumps(config))
    tensors = {
        name: x.clone() for name, x in load_file("adapter/adapter_model.safetensors").items()
    }
    tensors["base_model.model.lm_head.base_layer.weight"][200, 7] *= -1
    save_file(tensors, "adapter/adapter_model.safetensors")
    assert "lm_head.base_layer.weight" in evaluate("adapter", status=1)


@pytest.fixture
def exact_bitsandbytes(monkeypatch):
    """Its CPU kernel codes the absmax values by a lookup that sometimes misses the nearest code.
    Its portable one, in PyTorch, does not."""
    operator = torch.ops.bitsandbytes.quantize_blockwise
    portable = partial(operator.default._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd)
    monkeypatch.setattr(operator, "default", portable)


def round_to_nf4(model):
    """The blocks' matrices become what bitsandbytes computes with."""
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and "lora_" not in name and (".h." in name or ".layers." in name):
            matrix = weight.data.T if ".h." in name else weight.data
            packed = bnb.quantize_4bit(
                matrix.contiguous(), blocksize=64, quant_type="nf4", compress_statistics=True
            )
            matrix.copy_(bnb.dequantize_4bit(*packed))


@pytest.mark.parametrize("family", ["gpt2", "qwen2", "mistral", "smollm3", "gemma3_text"])
@pytest.mark.usefixtures("exact_bitsandbytes")
def test_qlora_matches_peft_on_the_values_of_bitsandbytes(family):
    theirs = save_adapter(family, target_modules="all-linear")
    exact = loss_of(theirs).item()
    round_to_nf4(theirs)
    assert abs(loss_of(theirs).item() - exact) > 1e-3
    assert evaluate("adapter", "--quantize", "nf4") == pytest.approx(
        loss_of(theirs).item(), abs=2e-5
    )
    assert train("adapter", "--quantize", "nf4") == pytest.approx(train_in_peft(theirs), abs=1e-4)


def test_a_base_is_known_by_its_values():
    save_base("llama")
    train("base", "--lora-rank", 2)
    before = evaluate("run")
    load("base").bfloat16().save_pretrained("base")
    assert evaluate("run") == before
    tensors = {name: tensor.clone() for name, tensor in load_file("base/model.safetensors").items()}
    tensors["model.embed_tokens.weight"][200, 7] *= -1
    save_file(tensors, "base/model.safetensors")
    assert "has changed" in evaluate("run", status=1)
