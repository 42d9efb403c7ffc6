import pytest
import torch

import oracle
from llmc_torch import scaled_masked_softmax
from oracle import TOLERANCE, assert_matches, random


def check(scores, mask=None, causal=False):
    hidden = torch.zeros_like(scores, dtype=torch.bool)
    if mask is not None:
        hidden |= mask
    if causal:
        hidden |= oracle.causally_hidden(*scores.shape[-2:], scores.device)
    poisoned = scores.detach().masked_fill(hidden, torch.nan)
    assert not scaled_masked_softmax(poisoned, mask, 0.4, causal)[hidden].any()
    assert_matches(
        lambda s: scaled_masked_softmax(s, mask, 0.4, causal),
        lambda s: oracle.masked_softmax(s * 0.4, hidden),
        [scores],
        2 * TOLERANCE[scores.dtype],  # backward starts from the rounded probabilities
    )


def test_every_short_length(device, dtype):
    for length in range(1, 131):
        check(random(8, length, length, device=device, dtype=dtype), causal=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "mask_shape", [(), (33,), (9, 1), (9, 33), (2, 1, 1, 33), (1, 3, 9, 33), (2, 3, 9, 33)], ids=str
)
def test_broadcast_masks(device, causal, mask_shape):
    check(random(2, 3, 9, 33, device=device), torch.rand(mask_shape, device=device) < 0.4, causal)


@pytest.mark.parametrize("shape", [(131073,), (3, 1025), (2, 3, 2, 5, 8)], ids=str)
def test_any_number_of_axes(device, shape):
    check(random(*shape, device=device), torch.rand(shape[-3:], device=device) < 0.3)


def test_transposed_scores_and_mask(device):
    check(random(2, 8, 5, device=device).mT, (torch.rand(8, 5, device=device) < 0.3).T)


@pytest.mark.parametrize("shape", [(33,), (9, 33), (3, 9, 33), (2, 2, 3, 9, 33)], ids=str)
def test_offset(device, dtype, shape):
    mask = torch.rand(shape, device=device) < 0.4
    offset = random(3 if len(shape) > 2 else 1, device=device, dtype=dtype, deviation=2)

    def with_one_more_logit(scores, offset):
        sink = offset.view(-1, *[1] * min(2, len(shape) - 1)).expand(*shape[:-1], 1)
        logits = torch.cat([(scores * 0.4).masked_fill(mask, -torch.inf), sink], -1)
        return logits.softmax(-1)[..., :-1]

    assert_matches(
        lambda scores, offset: scaled_masked_softmax(scores, mask, 0.4, offset=offset),
        with_one_more_logit,
        [random(*shape, device=device, dtype=dtype), offset],
        2 * TOLERANCE[dtype],
    )


def test_an_offset_with_no_keys_has_no_gradient(device):
    offset = torch.ones(3, device=device, requires_grad=True)
    scaled_masked_softmax(torch.ones(3, 2, 0, device=device), offset=offset).sum().backward()
    assert torch.equal(offset.grad, torch.zeros_like(offset))


def test_wrong_calls():
    scores = torch.randn(2, 3, 4)
    with pytest.raises(ValueError, match="does not broadcast"):
        scaled_masked_softmax(scores, torch.zeros(2, 4).bool())
    with pytest.raises(TypeError, match="True hides"):
        scaled_masked_softmax(scores, torch.zeros(3, 4))
    with pytest.raises(ValueError, match=r"offset must have shape \[2\]"):
        scaled_masked_softmax(scores, offset=torch.zeros(3))
    for scale in (0, -1e-60):
        with pytest.raises(ValueError, match="scale"):
            scaled_masked_softmax(scores, scale=scale)
