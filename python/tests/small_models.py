"""Small transformers models, and batches for them."""

import copy

import pytest
import torch

import llmc_torch

transformers = pytest.importorskip("transformers")


def build(family, device="cpu", tied=True, **options):
    """A small model, and a patched copy of it."""
    fields = {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
    if family == "gpt2":
        fields = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    if family in ("gemma2", "gemma3_text"):
        fields["final_logit_softcapping"] = 1.5
    sizes = {"vocab_size": 99, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        family, initializer_range=0.2, tie_word_embeddings=tied, **sizes, **ids, **fields
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(device)
    return model, llmc_torch.patch(copy.deepcopy(model), **options)


def batch(device="cpu", rows=3):
    tokens = torch.randint(3, 99, (rows, 12), device=device)
    labels = tokens.masked_fill(torch.rand(tokens.shape, device=device) < 0.4, -100)
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels}
