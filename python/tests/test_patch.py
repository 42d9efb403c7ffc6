import copy
import inspect

import pytest
import torch

import llmc_torch
from oracle import error

transformers = pytest.importorskip("transformers")

FAMILIES = ["gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"]


def build(family, device="cpu"):
    """A small model, and a patched copy of it."""
    fields = {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
    if family == "gpt2":
        fields = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    if family in ("gemma2", "gemma3_text"):
        fields["final_logit_softcapping"] = 1.5
    sizes = {"vocab_size": 99, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        family, initializer_range=0.2, **sizes, **ids, **fields
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(device)
    return model, llmc_torch.patch(copy.deepcopy(model))


def batch(device="cpu", rows=3):
    tokens = torch.randint(3, 99, (rows, 12), device=device)
    labels = tokens.masked_fill(torch.rand(tokens.shape, device=device) < 0.4, -100)
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels}


def assert_same_step(model, patched, inputs):
    want, got = model(**inputs), patched(**inputs)
    assert got.logits is None
    assert error(got.loss, want.loss) < 1e-6
    gradients = []
    for each, loss in ((patched, got.loss), (model, want.loss)):
        trained = [parameter for parameter in each.parameters() if parameter.requires_grad]
        gradients.append(torch.cat([g.flatten() for g in torch.autograd.grad(loss, trained)]))
    assert error(*gradients) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_equal_loss_and_gradients(device, family):
    assert_same_step(*build(family, device), batch(device))


def test_frozen_head():
    models = build("llama")
    for model in models:
        model.lm_head.requires_grad_(False)
    assert_same_step(*models, batch())


def test_the_steps_label_count_and_shifted_labels():
    inputs = batch()
    assert_same_step(*build("qwen2"), inputs | {"num_items_in_batch": torch.tensor(50)})
    assert_same_step(*build("qwen2"), inputs | {"shift_labels": inputs["labels"].flip(1)})


def test_other_calls_are_unchanged():
    (model, patched), inputs = build("llama"), batch()
    tokens = inputs["input_ids"]
    assert inspect.signature(patched.forward) == inspect.signature(model.forward)
    assert torch.equal(patched(tokens).logits, model(tokens).logits)
    assert torch.equal(*(m.generate(tokens, max_new_tokens=3) for m in (model, patched)))
    loss, logits, *_ = patched(tokens, labels=inputs["labels"], return_dict=False)
    assert logits is None and error(loss, model(**inputs).loss) < 1e-6
    llmc_torch.patch(patched, eval_logits=True)
    assert patched.train()(**inputs).logits is None
    assert torch.equal(patched.eval()(**inputs).logits, model(**inputs).logits)


def test_a_copy_trains_its_own_weights():
    model, patched = build("llama")
    assert_same_step(model, copy.deepcopy(patched), batch())


def test_compiles_with_no_graph_break():
    model, patched = build("llama")
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    assert_same_step(model, compiled, batch() | {"use_cache": False})


def test_trainer_with_gradient_accumulation(tmp_path):
    pytest.importorskip("accelerate")
    inputs = batch(rows=12)
    examples = [{name: values[at] for name, values in inputs.items()} for at in range(12)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        max_steps=2,
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
    )
    losses, weights = [], []
    for model in build("qwen2"):
        trainer = transformers.Trainer(model, arguments, train_dataset=examples)
        losses.append([trainer.train().training_loss, trainer.evaluate(examples)["eval_loss"]])
        weights.append(torch.nn.utils.parameters_to_vector(model.parameters()))
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    assert error(weights[1], weights[0]) < 1e-6


def test_what_cannot_be_patched_is_refused():
    model, patched = build("llama")
    with pytest.raises(TypeError, match="not LlamaModel"):
        llmc_torch.patch(model.model)
    with pytest.raises(TypeError, match="no option 'reduction'"):
        llmc_torch.patch(model, reduction="sum")
    patched.lm_head = torch.nn.Sequential(patched.lm_head)
    with pytest.raises(TypeError, match="bypass this Sequential"):
        patched(**batch())
