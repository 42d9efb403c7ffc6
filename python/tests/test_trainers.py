"""A patched model in transformers' Trainer and TRL's trainers, against the unpatched one."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F

import llmc_torch
from oracle import error
from small_models import batch, build, transformers

pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("error:llmc_torch")

TRAINING = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "max_steps": 2,
    "optim": "sgd",
    "learning_rate": 0.1,
    "max_grad_norm": 0,
    "use_cpu": True,
    "bf16": False,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


@pytest.fixture
def examples():
    inputs = batch(rows=12)
    return [{name: values[at] for name, values in inputs.items()} for at in range(12)]


@pytest.fixture
def fused_calls(monkeypatch):
    """Gains an entry for each call of the fused loss: whether it was for a gradient."""
    calls, real = [], llmc_torch.linear_cross_entropy

    def counted(*args, **kwargs):
        calls.append(torch.is_grad_enabled())
        return real(*args, **kwargs)

    monkeypatch.setattr(llmc_torch._patch, "linear_cross_entropy", counted)
    return calls


def weights_of(model):
    return torch.nn.utils.parameters_to_vector(model.parameters())


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_trainer(tmp_path, examples, fused_calls, smoothing):
    arguments = transformers.TrainingArguments(
        tmp_path, label_smoothing_factor=smoothing, **TRAINING
    )
    losses, (model, patched) = [], build("qwen2")
    for each in (model, patched):
        trainer = transformers.Trainer(each, arguments, train_dataset=examples)
        losses.append([trainer.train().training_loss, trainer.evaluate(examples)["eval_loss"]])
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    assert error(weights_of(patched), weights_of(model)) < 1e-6
    assert fused_calls == [True] * 6 + [False] * 2
    assert error(patched(**(inputs := batch())).loss, model(**inputs).loss) < 1e-6


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_predictions_and_metrics_get_logits(tmp_path, examples, smoothing):
    def metrics(prediction):
        return {"mean": prediction.predictions.mean()}

    arguments = transformers.TrainingArguments(
        tmp_path, label_smoothing_factor=smoothing, **TRAINING
    )
    model, patched = build("llama")
    want, got = (transformers.Trainer(m, arguments).predict(examples) for m in (model, patched))
    assert got.predictions.shape == (12, 12, 99) and (got.predictions == want.predictions).all()
    assert got.metrics["test_loss"] == pytest.approx(want.metrics["test_loss"], rel=1e-6)
    found = transformers.Trainer(patched, arguments, compute_metrics=metrics).evaluate(examples)
    assert found["eval_mean"] == want.predictions.mean()
    assert patched(**batch()).logits is None


def test_a_trainer_that_bypasses_the_patch_is_named_once(tmp_path, examples):
    def loss(output, labels, **_):
        return F.cross_entropy(output.logits.mT, labels)

    arguments = transformers.TrainingArguments(tmp_path, **TRAINING)
    trainer = transformers.Trainer(
        build("llama")[1], arguments, train_dataset=examples, compute_loss_func=loss
    )
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        trainer.train()
    (message,) = [str(each.message) for each in heard if "llmc" in str(each.message)]
    assert "bypassed, because Trainer computes the loss" in message


@pytest.fixture
def trl():
    return pytest.importorskip("trl", reason="needs trl")


def tokenizer():
    import tokenizers

    words = {f"w{token}": token for token in range(99)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w1"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="w0", eos_token="w2"
    )


def dataset(*columns):
    import datasets

    def text():
        return "".join(
            f" w{token}" for token in torch.randint(3, 99, (int(torch.randint(2, 7, ())),))
        )

    return datasets.Dataset.from_list([{column: text() for column in columns} for _ in range(12)])


def assert_same_training(make_trainer, models, fused_calls, metrics):
    """The weights and the logged metrics are equal, and each micro-batch used the fused loss."""
    logs, start = [], weights_of(models[0]).clone()
    for at, model in enumerate(models):
        trainer = make_trainer(model, at)
        trainer.train()
        logs.append([trainer.state.log_history[-1][name] for name in ("train_loss", *metrics)])
    assert logs[1] == pytest.approx(logs[0], rel=1e-4, abs=1e-5)
    assert error(*(weights_of(model) - start for model in reversed(models))) < 1e-4
    assert sum(fused_calls) == 6


SFT = {"nll": {}, "dft": {"loss_type": "dft"}, "smoothing": {"label_smoothing_factor": 0.2}}


@pytest.mark.parametrize("kind", [*SFT, "patch's smoothing", "patched late"])
def test_sft(trl, tmp_path, fused_calls, kind):
    rows, models = dataset("prompt", "completion"), build("llama")
    settings = [SFT.get(kind, {})] * 2
    if kind == "patch's smoothing":
        llmc_torch.patch(models[1], label_smoothing=0.2)
        settings = [SFT["smoothing"], {}]
    if kind == "patched late":
        models = models[0], copy.deepcopy(models[0])

    def make_trainer(model, at):
        arguments = trl.SFTConfig(tmp_path, **TRAINING, **settings[at])
        trainer = trl.SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer())
        if kind == "patched late" and at:
            llmc_torch.patch(model)
        return trainer

    assert_same_training(make_trainer, models, fused_calls, ["entropy", "mean_token_accuracy"])


@pytest.mark.parametrize(("family", "weighting"), [("llama", False), ("gemma2", True)])
def test_dpo(trl, tmp_path, fused_calls, family, weighting):
    rows, reference = dataset("prompt", "chosen", "rejected"), build(family)[0]

    def make_trainer(model, _):
        arguments = trl.DPOConfig(tmp_path, use_weighting=weighting, **TRAINING)
        return trl.DPOTrainer(
            model,
            copy.deepcopy(reference),
            arguments,
            train_dataset=rows,
            processing_class=tokenizer(),
        )

    metrics = ["entropy", "logits/chosen", "logps/rejected", "mean_token_accuracy"]
    assert_same_training(make_trainer, build(family), fused_calls, metrics)


@pytest.mark.parametrize("cast", [False, True])
def test_grpo(trl, tmp_path, fused_calls, cast):
    rows = dataset("prompt")

    def reward(completion_ids, **_):
        return [float(sum(tokens) % 7) for tokens in completion_ids]

    def make_trainer(model, _):
        settings = {"num_generations": 2, "max_completion_length": 4, "temperature": 0.7}
        arguments = trl.GRPOConfig(tmp_path, cast_lm_head_to_fp32=cast, **settings, **TRAINING)
        return trl.GRPOTrainer(model, reward, arguments, rows, processing_class=tokenizer())

    assert_same_training(make_trainer, build("llama"), fused_calls, ["entropy", "reward"])


@pytest.mark.parametrize(("family", "labels"), [("llama", "labels"), ("gemma2", "shift_labels")])
def test_every_field_of_trls_output(trl, family, labels):
    fields = ("log_probs", "entropy", "is_top1", "mean_logits", "log_sum_sq_probs")
    models, inputs = build(family), batch()
    best = models[0](inputs["input_ids"]).logits.argmax(-1)
    target = inputs.pop("labels")
    target[0] = best[0].roll(1 if labels == "labels" else 0)
    for model in models:
        trl.trainer.utils.add_fused_lm_head(model, temperature=0.7, outputs=fields)
    want, got = (model(**inputs, **{labels: target}, fused_lm_head=True) for model in models)
    assert got.keys() == want.keys() and got.is_top1[0].all()
    assert all(error(got[name], want[name].double()) < 1e-5 for name in want)


def test_what_trl_alone_computes_is_left_to_it(trl):
    inputs = batch() | {"score_ids": torch.randint(99, (3, 12, 2)), "fused_lm_head": True}
    model, patched = build("llama")
    trl.trainer.utils.add_fused_lm_head(model), trl.trainer.utils.add_fused_lm_head(patched)
    with pytest.warns(UserWarning, match="bypassed, because TRL asks for score_ids"):
        assert torch.equal(patched(**inputs).score_log_probs, model(**inputs).score_log_probs)


def test_regularizers_stay_out_of_log_probabilities(trl):
    inputs = batch() | {"fused_lm_head": True}
    model, patched = build("llama", z_loss=0.1)
    trl.trainer.utils.add_fused_lm_head(model), trl.trainer.utils.add_fused_lm_head(patched)
    with pytest.warns(UserWarning, match="no place for z_loss"):
        got, want = patched(**inputs), model(**inputs)
    assert error(got.log_probs, want.log_probs) < 1e-6 and error(got.loss, want.loss) < 1e-6
    assert torch.equal(got.label_mask, want.label_mask)
