"""Makes the small reference checkpoints in checkpoints/ again."""

from dataclasses import replace
from pathlib import Path

from samples import llama3_rope, load, random_batch, random_model, save_in_bf16, shape
from traces import Settings, write_reference

LENGTH = 136  # past one tile of 128, and no multiple of 16

# Heads of 64 and 256 reach the GPU's tensor-core attention, and Qwen3's of 24 its plain one.
CONFIGS: dict[str, dict[str, object]] = {
    "gpt2": {
        "vocab_size": 67,
        "n_positions": LENGTH + 1,
        "n_layer": 2,
        "n_embd": 128,
        "n_head": 2,
        "n_inner": 72,
    },
    "llama": shape(131, 2, 48, (6, 2), 88, head_dim=64, **llama3_rope(32.0, 64)),
    "qwen3": shape(
        257, 2, 40, (2, 1), 56, head_dim=24, attention_bias=True, tie_word_embeddings=True
    ),
    # Its first layer has a window, and its second linear RoPE scaling.
    "gemma3": shape(
        131,
        2,
        40,
        (2, 1),
        72,
        head_dim=256,
        query_pre_attn_scalar=192,
        sliding_window=50,
        sliding_window_pattern=2,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
}
FAMILIES = {"gpt2-shallow": "gpt2", "gemma3": "gemma3_text"}
# Muon enlarges rounding errors wherever a gradient lacks full rank, as the first GPT-2's do: it is
# wider than its vocabulary. There PyTorch's own bf16 iteration is 7% from its fp32 one.
CONFIGS["gpt2-shallow"] = CONFIGS["gpt2"] | {
    "vocab_size": 389,
    "n_layer": 1,
    "n_embd": 96,
    "n_head": 6,
    "n_inner": 200,
}

ADAMW = Settings(buckets=251, learning_rate=1e-3, epsilon=1e-4)
MUON = replace(ADAMW, steps=4, muon=True)


def main() -> None:
    for name, config in CONFIGS.items():
        folder = Path(__file__).parent / "checkpoints" / name
        model = random_model(FAMILIES.get(name, name), config)
        save_in_bf16(model, folder)
        (folder / "generation_config.json").unlink()
        batch = random_batch(model.config.vocab_size, 2, LENGTH)
        if name != "gpt2-shallow":
            write_reference(folder / "reference.safetensors", model, batch, ADAMW)
        if name not in ("gpt2", "gemma3"):
            write_reference(folder / "reference_muon.safetensors", load(folder), batch, MUON)


if __name__ == "__main__":
    main()
