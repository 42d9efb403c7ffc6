"""llmc's loss, softmax and attention kernels for PyTorch, on CPU and CUDA tensors."""

from ._attention import causal_attention
from ._library import check_labels
from ._linear import linear_cross_entropy, linear_logprobs_entropy
from ._logits import cross_entropy
from ._loss import EntropyOutput, LossOutput
from ._patch import patch
from ._softmax import scaled_masked_softmax

__all__ = [
    "EntropyOutput",
    "LossOutput",
    "causal_attention",
    "check_labels",
    "cross_entropy",
    "linear_cross_entropy",
    "linear_logprobs_entropy",
    "patch",
    "scaled_masked_softmax",
]
