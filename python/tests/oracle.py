"""PyTorch's float64 results, and the comparison with them."""

import torch
import torch.nn.functional as F

# Errors are relative, by norm. Rounding once to bf16 gives 1.7e-3, and to fp16 2.1e-4.
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 4e-3, torch.float16: 6e-4}


def error(got, want):
    assert got.shape == want.shape
    difference = (got.detach().double() - want.detach()).norm()
    return float(difference / want.detach().norm()) if difference != 0 else 0.0


def random(*shape, device, dtype=torch.float32, deviation=1.0):
    return (torch.randn(*shape) * deviation).to(device, dtype).requires_grad_()


def head_inputs(device, dtype=torch.float32, rows=(3, 37), vocabulary=517, width=64):
    """x, weight, and labels of which about a fifth are ignored."""
    x = random(*rows, width, device=device, dtype=dtype)
    weight = random(vocabulary, width, device=device, dtype=dtype, deviation=2 / width**0.5)
    target = torch.randint(vocabulary, rows).masked_fill(torch.rand(rows) < 0.2, -100)
    return x, weight, target.to(device)


def as_tuple(outputs):
    return (outputs,) if isinstance(outputs, torch.Tensor) else tuple(outputs)


def evaluate(function, inputs):
    """The outputs, then the gradients for signed upstreams that every float type holds exactly."""
    outputs = as_tuple(function(*inputs))
    generator = torch.Generator().manual_seed(1)
    upstreams = [
        (torch.randint(64, out.shape, generator=generator) * 2 - 63).to(out) / 32 for out in outputs
    ]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return [*outputs, *torch.autograd.grad(outputs, leaves, upstreams)]


def in_float64(inputs):
    return [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in inputs]


def errors(function, reference, inputs):
    pairs = zip(evaluate(function, inputs), evaluate(reference, in_float64(inputs)), strict=True)
    return [error(got, want) for got, want in pairs]


def assert_matches(function, reference, inputs, tolerance=None):
    found = errors(function, reference, inputs)
    tolerance = tolerance or TOLERANCE[inputs[0].dtype]
    assert all(value <= tolerance for value in found), f"outputs, then gradients: {found}"


def transform(logits, softcap=None, temperature=1.0):
    return (softcap * torch.tanh(logits / softcap) if softcap else logits) / temperature


def loss(
    logits,
    target,
    class_weight=None,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    z_loss=0.0,
    shift=0,
    **transforms,
):
    """Classes lie on the last axis."""
    u = transform(logits, **transforms)
    if shift:
        target = F.pad(target[..., shift:], (0, shift), value=ignore_index)
    soft = target.is_floating_point()
    main = F.cross_entropy(
        u.reshape(-1, u.shape[-1]),
        target.double().reshape(-1, u.shape[-1]) if soft else target.flatten(),
        None if class_weight is None else class_weight.double(),
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    counted = torch.ones_like(u[..., 0]) if soft else target != ignore_index
    penalty = z_loss * u.logsumexp(-1) ** 2 * counted
    if reduction == "none":
        return main.view(penalty.shape) + penalty
    return main + penalty.sum() / (counted.sum() if reduction == "mean" else 1)


def weighted_loss(
    logits, target, token_weight, token_scaling, reduction="mean", shift=0, **options
):
    factor = token_weight.double().roll(-shift, -1)
    if token_scaling:
        factor = factor * (-loss(logits.detach(), target, reduction="none", shift=shift)).exp()
    losses = factor * loss(logits, target, reduction="none", shift=shift, **options)
    if reduction == "none":
        return losses
    return losses.sum() / ((target[..., shift:] >= 0).sum() if reduction == "mean" else 1)


def logprobs_entropy(logits, target, **transforms):
    log_p = transform(logits, **transforms).log_softmax(-1)
    chosen = log_p.gather(-1, target.clamp(min=0)[..., None])[..., 0]
    return chosen * (target >= 0), -(log_p.exp() * log_p).sum(-1) * (target >= 0)


def causally_hidden(queries, keys, device):
    return torch.ones(queries, keys, dtype=torch.bool, device=device).triu(keys - queries + 1)


def masked_softmax(scores, hidden):
    empty = hidden.all(-1, keepdim=True)
    return scores.masked_fill(hidden, -torch.inf).masked_fill(empty, 0).softmax(-1) * ~empty


def attention(q, k, v, scale=None, key_mask=None, document_ids=None, window=None):
    queries, keys = q.shape[1], k.shape[1]
    k, v = (tensor.repeat_interleave(q.shape[2] // k.shape[2], 2) for tensor in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (scale or q.shape[3] ** -0.5)
    hidden = causally_hidden(queries, keys, q.device)
    if window is not None:
        hidden = hidden | torch.ones_like(hidden).tril(keys - queries - window)
    if key_mask is not None:
        hidden = hidden | key_mask[:, None, None, :]
    if document_ids is not None:
        hidden = hidden | (document_ids[:, None, -queries:, None] != document_ids[:, None, None, :])
    return torch.einsum("bhqk,bkhd->bqhd", masked_softmax(scores, hidden), v)
