"""Random models and batches in which a wiring mistake shows."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

from traces import IGNORED, Model

SHAKESPEARE = Path(__file__).with_name("shakespeare_tokens.txt")

logging.disable_progress_bar()


def llama3_rope(factor: float, original_length: int) -> dict[str, Any]:
    scaling = {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": original_length,
    }
    return {"rope_theta": 500000.0, "rope_scaling": scaling}


def shape(
    vocabulary: int, layers: int, width: int, heads: tuple[int, int], mlp_width: int, **rest: Any
) -> dict[str, Any]:
    """A config for the families other than GPT-2. `heads` is (query heads, KV heads)."""
    return {
        "vocab_size": vocabulary,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "intermediate_size": mlp_width,
        **rest,
    }


@torch.no_grad()
def random_model(family: str, config: dict[str, Any], lively: bool = True) -> Model:
    """Its biases are not 0, its norms do not scale by 1, and every weight is exact in bf16.

    The usual deviation of 0.02 leaves a narrow model's attention flat and its activations
    linear. A lively model's matrices keep their inputs' scale instead.
    """
    torch.manual_seed(0)
    # transformers gives a pad token's embedding no gradient.
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    settings = AutoConfig.for_model(family, **copy.deepcopy(tokens | config))
    model = AutoModelForCausalLM.from_config(settings)
    unit = 0 if family.startswith("gemma") else 1  # Gemma's norms add 1 to their weights
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            mean, deviation = (0, 0.1 if lively else 0.02) if "bias" in name else (unit, 0.1)
            parameter.normal_(mean, deviation)
        elif lively:
            parameter.normal_(0, settings.get_text_config().hidden_size ** -0.5)
        parameter.copy_(parameter.bfloat16())
    return model


def with_vision_tower(text_config: dict[str, Any]) -> Model:
    """A Gemma 3 as the larger checkpoints hold it."""
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    parts = {"text_config": text_config, "vision_config": vision, "mm_tokens_per_image": 4}
    return random_model("gemma3", parts)


def load(folder: Path | str) -> Model:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def save_in_bf16(model: Model, folder: Path) -> None:
    # Module.to would round the RoPE frequencies too.
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    model.save_pretrained(folder)
    for parameter in model.parameters():
        parameter.data = parameter.data.float()


def batch_of(tokens: Tensor, sequences: int, length: int) -> Tensor:
    """[inputs, targets], each [sequences, length], from the start of a text."""
    count = sequences * length
    return torch.stack([tokens[:count], tokens[1 : count + 1]]).view(2, sequences, length)


def random_batch(vocabulary: int, sequences: int, length: int) -> Tensor:
    """Holds the first and the last id, and ignores targets unevenly."""
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(vocabulary, (sequences * length + 1,), generator=generator)
    tokens[length // 2], tokens[-2] = 0, vocabulary - 1
    batch = batch_of(tokens, sequences, length)
    batch[1, 0, : length // 4] = IGNORED
    batch[1, -1, 3::7] = IGNORED
    return batch


def read_tokens(path: Path = SHAKESPEARE) -> Tensor:
    lines = [line for line in path.read_text().splitlines() if not line.startswith("#")]
    return torch.tensor([int(word) for line in lines for word in line.split()])
