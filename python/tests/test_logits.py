import pytest
import torch
import torch.nn.functional as F

import oracle
from llmc_torch import cross_entropy
from oracle import assert_matches, random


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("shape", [(33,), (19, 33), (4, 33, 5, 2)], ids=str)
def test_equals_torch(device, dtype, reduction, soft, shape):
    logits, axis = random(*shape, device=device, dtype=dtype, deviation=3), min(1, len(shape) - 1)
    target = torch.randn(shape, device=device).softmax(axis)
    weight = torch.rand(33, device=device)
    options = {"reduction": reduction, "label_smoothing": 0.1}
    if not soft:
        target = target.argmax(axis)
        options["ignore_index"] = 32 - int(target.flatten()[0]) // 17 * 32
    wide_target = target.double() if soft else target
    assert_matches(
        lambda z: cross_entropy(z, target, weight, **options),
        lambda z: F.cross_entropy(z, wide_target, weight.double(), **options),
        [logits],
    )


def test_last_axis_strided_rows_and_more_options(device, dtype):
    padded = F.pad(torch.randn(2, 9, 1025), (1, 2), value=torch.nan).to(device, dtype)
    target = torch.randint(1025, (2, 9), device=device)
    options = {"z_loss": 0.01, "softcap": 2.0, "temperature": 0.5, "shift": 1}
    assert_matches(
        lambda z: cross_entropy(z, target, axis=-1, **options),
        lambda z: oracle.loss(z, target, **options),
        [padded[..., 1:-2].requires_grad_()],
    )


def test_token_weights_and_scaling(device):
    target = torch.randint(20, (7,), device=device)
    options = {"token_weight": torch.randn(7, device=device), "token_scaling": True}
    assert_matches(
        lambda z: cross_entropy(z, target, **options),
        lambda z: oracle.weighted_loss(z, target, **options),
        [random(7, 20, device=device)],
    )


def test_probabilities(device):
    p = torch.randn(7, 20, device=device).softmax(-1).requires_grad_()
    target = torch.randint(20, (7,), device=device)
    assert_matches(
        lambda p: cross_entropy(p, target, probabilities=True),
        lambda p: F.nll_loss(p.log(), target),
        [p],
    )


def test_extra_outputs(device):
    logits, target = random(7, 3, device=device), torch.randint(3, (7,), device=device)
    extras = {"return_lse": True, "return_predicted": True, "return_accuracy": True}
    out = cross_entropy(logits, target, **extras)
    torch.testing.assert_close(out.lse, logits.logsumexp(-1))
    assert torch.equal(out.predicted, logits.argmax(-1))
    torch.testing.assert_close(out.accuracy, (out.predicted == target).float().mean())


def test_the_gradient_can_replace_the_logits(device, dtype):
    source = random(7, 300, device=device, dtype=dtype)
    target = torch.randint(300, (7,), device=device)
    (want,) = torch.autograd.grad(cross_entropy(source, target), source)
    logits = source * 1
    other_reader = logits.sin().sum()
    (got,) = torch.autograd.grad(cross_entropy(logits, target, inplace_backward=True), logits)
    assert torch.equal(got, want) and got.data_ptr() == logits.data_ptr()
    with pytest.raises(RuntimeError, match="inplace operation"):
        other_reader.backward()


def test_a_retained_graph_keeps_its_logits(device):
    logits, target = random(7, 30, device=device) * 1, torch.randint(30, (7,), device=device)
    loss = cross_entropy(logits, target, inplace_backward=True)
    (first,) = torch.autograd.grad(loss, logits, retain_graph=True)
    (second,) = torch.autograd.grad(loss, logits)
    assert torch.equal(first, second) and first.data_ptr() != logits.data_ptr()


def test_wrong_calls():
    logits, target = torch.randn(2, 5, 7), torch.zeros(2, 5).long()
    with pytest.raises(ValueError, match="axis=1"):
        cross_entropy(logits, target)
    with pytest.raises(ValueError, match="no axis 3"):
        cross_entropy(logits, target, axis=3)
    with pytest.raises(ValueError, match="no gradient"):
        cross_entropy(logits, logits.softmax(1).requires_grad_())
    with pytest.raises(ValueError, match="label"):
        cross_entropy(logits, target + 7, axis=-1)
