"""Inputs for the linear cross-entropy benchmarks, and their exact gradients."""

from collections.abc import Callable

import torch
from torch import Tensor

ZIPF_EXPONENT = 1.2
LABEL_BOOST = 10

TokenLosses = Callable[["Inputs", Tensor, slice], Tensor]  # from these rows' fp32 logits


class Inputs:
    """bf16 x and weight. `kind` is one of:

    plain    logits of deviation 2, uniform labels
    ignored  the same, with a random half of the labels ignored
    unit     weights of variance 1: logits in the hundreds
    small    weights of deviation 0.02, as at the start of training
    peaked   like a trained model: Zipf labels, and logits that favour the label and frequent tokens
    """

    def __init__(self, kind: str, shape: tuple[int, int, int], device: str) -> None:
        rows, vocabulary, width = shape
        torch.manual_seed(0)
        deviation = {"unit": 1, "small": 0.02, "peaked": width**-0.5}.get(kind, 2 * width**-0.5)
        x = torch.randn(rows, width, device=device, dtype=torch.bfloat16)
        weight = torch.empty(vocabulary, width, device=device, dtype=x.dtype).normal_(0, deviation)
        self.labels = torch.randint(vocabulary, (rows,), device=device)
        if kind == "ignored":
            self.labels[torch.randperm(rows, device=device)[: rows // 2]] = -100
        if kind == "peaked":
            log_prior = -ZIPF_EXPONENT * torch.arange(1, vocabulary + 1, device=device).log()
            self.labels = torch.multinomial(log_prior.exp(), rows, replacement=True)
            x += LABEL_BOOST * weight[self.labels]
            x[:, 0], weight[:, 0] = 8, log_prior / 8  # one constant feature carries the prior
        self.x, self.weight = x.requires_grad_(), weight.requires_grad_()
        self.bias = torch.randn(vocabulary, device=device, dtype=x.dtype).requires_grad_()
        self.token_weight = torch.rand(rows, device=device)

    def exact_gradients(self, token_losses: TokenLosses) -> tuple[Tensor, Tensor]:
        """Of the mean loss, in fp32. TF32 holds bf16 inputs exactly, and G goes in as two parts."""
        x, weight = self.x.detach().float(), self.weight.detach().float()
        dx, dweight = torch.zeros_like(x), torch.zeros_like(weight)
        counted = (self.labels >= 0).sum()
        torch.backends.cuda.matmul.allow_tf32 = True
        for start in range(0, len(x), 2048):
            rows = slice(start, start + 2048)
            logits = (x[rows] @ weight.T).requires_grad_()
            (g,) = torch.autograd.grad(token_losses(self, logits, rows).sum() / counted, logits)
            high = g.bfloat16().float()
            for part in (high, g.sub_(high)):
                dx[rows].addmm_(part, weight)
                dweight.addmm_(part.T, x[rows])
        torch.backends.cuda.matmul.allow_tf32 = False
        return dx, dweight
