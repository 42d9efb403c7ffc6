import copy
import inspect

import pytest
import torch

import llmc_torch
import oracle
from oracle import error
from small_models import batch, build

FAMILIES = ["gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"]


def assert_same_step(model, patched, inputs):
    with torch.random.fork_rng():  # both draw the same dropout
        want = model(**inputs)
    got = patched(**inputs)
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


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_compiles_with_no_graph_break(family):
    model, patched = build(family)
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    assert_same_step(model, compiled, batch() | {"use_cache": False})


def test_a_pickled_model_keeps_its_patch_and_options(tmp_path):
    (model, patched), inputs = build("llama", z_loss=0.1), batch()
    torch.save(patched, tmp_path / "model.pt")
    loaded = torch.load(tmp_path / "model.pt", weights_only=False)
    assert loaded(**inputs).logits is None
    assert loaded(**inputs).loss == patched(**inputs).loss != model(**inputs).loss


def test_a_saved_model_is_a_plain_one(tmp_path):
    for name, each in zip("ab", build("llama"), strict=True):
        each.save_pretrained(tmp_path / name)
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "a" / file).read_bytes() == (tmp_path / "b" / file).read_bytes()


def test_a_data_parallel_replica_runs_its_own_weights():
    (model, patched), (other, _) = build("llama"), build("llama")
    replica = patched._replicate_for_data_parallel()  # as torch.nn.parallel.replicate begins
    replica.model, replica.lm_head = other.model, other.lm_head
    inputs = batch()
    assert replica(**inputs).logits is None
    assert error(replica(**inputs).loss, other(**inputs).loss) < 1e-6
    assert error(patched(**inputs).loss, model(**inputs).loss) < 1e-6


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_the_loss_is_the_same_with_logits(family):
    (model, patched), inputs = build(family, z_loss=0.1, label_smoothing=0.1), batch()
    want = patched.eval()(**inputs).loss
    got = llmc_torch.patch(patched, eval_logits=True, z_loss=0.1, label_smoothing=0.1)(**inputs)
    assert error(got.loss, want) < 1e-6 and got[0] is got.loss
    assert torch.equal(got.logits, model.eval()(**inputs).logits)


def own_loss(model):
    model.loss_function = lambda logits, **_: logits.square().mean()


def hooked_head(model):
    model.lm_head.register_forward_hook(lambda _module, _inputs, logits: logits * 2)


def replaced_head_forward(model):
    model.lm_head.forward = lambda x: 2 * x @ model.lm_head.weight.T


def other_head(model):
    model.lm_head = torch.nn.Sequential(model.lm_head, torch.nn.Tanh())


@pytest.mark.parametrize("change", [own_loss, hooked_head, replaced_head_forward, other_head])
def test_what_needs_the_logits_keeps_its_loss_and_is_told_once(change):
    (model, patched), inputs = build("llama"), batch()
    change(model), change(patched)
    with pytest.warns(UserWarning, match="llmc_torch: the fused loss is bypassed") as heard:
        losses = [patched(**inputs).loss for _ in range(2)]
    assert len(heard) == 1 and losses == [model(**inputs).loss] * 2


ADAPTERS = {
    "blocks": {"target_modules": ["q_proj"]},
    "saved head": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    "head": {"target_modules": ["q_proj", "lm_head"], "r": 3},
    "head with dropout": {"target_modules": ["lm_head"], "lora_dropout": 0.3, "use_rslora": True},
    "head with a bias": {"target_modules": ["lm_head"], "lora_bias": True},
}


def with_adapters(model, **settings):
    """Its adapters are random, and the same on every call."""
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.2)
    return model


@pytest.mark.filterwarnings("ignore:.*lora_bias", "error:llmc_torch")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_peft(device, kind):
    model, patched = (with_adapters(m, **ADAPTERS[kind]) for m in build("llama", device, False))
    inputs = batch(device)
    assert_same_step(model, patched, inputs)
    with model.disable_adapter(), patched.disable_adapter():
        assert error(patched(**inputs).loss, model(**inputs).loss) < 1e-6
    if kind == "head":
        patched.merge_adapter()
        assert error(patched(**inputs).loss, model(**inputs).loss) < 1e-6


def test_dora_on_the_head_keeps_its_loss_and_the_options():
    settings = {"target_modules": ["lm_head"], "use_dora": True}
    model, patched = (with_adapters(m, **settings) for m in build("llama", tied=False, z_loss=0.1))
    inputs = batch()
    want = oracle.loss(model(**inputs).logits.double(), inputs["labels"], z_loss=0.1, shift=1)
    with pytest.warns(UserWarning, match="not plain LoRA"):
        assert error(patched(**inputs).loss, want) < 1e-6


@pytest.mark.filterwarnings("error:llmc_torch")
@pytest.mark.parametrize("layout", ["accelerate", "accelerate, tied", "alone", "root", "LoRA"])
def test_fsdp2(mesh, layout):
    """accelerate makes one unit of the final norm, the head and an embedding that is tied to it."""
    from torch.distributed.fsdp import fully_shard

    inputs, results = batch(), []
    for model in build("llama", tied="tied" in layout):
        root = with_adapters(model, **ADAPTERS["head"]) if layout == "LoRA" else model
        fully_shard(model.model.layers[0], mesh=mesh)
        tail = [model.model.norm, *[model.model.embed_tokens] * ("tied" in layout), model.lm_head]
        if layout == "alone":
            fully_shard(model.lm_head, mesh=mesh, reshard_after_forward=True)
        elif layout != "root":
            fully_shard(tail, mesh=mesh, reshard_after_forward=False)
        fully_shard(root, mesh=mesh)
        optimizer = torch.optim.SGD(root.parameters(), lr=0.5)
        for _ in range(2):  # the second step needs the first one's update gathered
            output = root(**inputs)
            output.loss.backward()
            optimizer.step()
        results.append(torch.cat([p.full_tensor().flatten() for p in root.parameters()]))
    assert output.logits is None and error(results[1], results[0]) < 1e-6


@pytest.mark.filterwarnings("error:llmc_torch")
def test_an_offloaded_head():
    accelerate = pytest.importorskip("accelerate")
    (model, _), inputs = build("llama", tied=False), batch()
    offloaded = llmc_torch.patch(accelerate.cpu_offload(copy.deepcopy(model), torch.device("cpu")))
    output = offloaded(**inputs)
    assert offloaded.lm_head.weight.is_meta and output.logits is None
    assert error(output.loss, model(**inputs).loss) < 1e-6
    assert torch.equal(offloaded(inputs["input_ids"]).logits, model(inputs["input_ids"]).logits)


def test_what_cannot_be_patched_is_refused():
    model, _ = build("llama")
    with pytest.raises(TypeError, match="not LlamaModel"):
        llmc_torch.patch(model.model)
    with pytest.raises(TypeError, match="no option 'reduction'"):
        llmc_torch.patch(model, reduction="sum")
    model.forward = lambda **_: None
    with pytest.raises(ValueError, match="forward has been replaced"):
        llmc_torch.patch(model)
