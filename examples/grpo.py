"""GRPO on llmc_torch.linear_logprobs_entropy: a tiny Llama learns to write even tokens.

python examples/grpo.py

For a real task, load a pretrained policy and replace the prompts and `reward`.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

import llmc_torch

VOCABULARY, PROMPTS, PROMPT_LENGTH, GROUP, COMPLETION_LENGTH = 64, 4, 3, 8, 6
TEMPERATURE, CLIP, KL_WEIGHT, ENTROPY_WEIGHT = 0.9, 0.2, 0.02, 0.001
ROLLOUTS, UPDATES_PER_ROLLOUT = 15, 2


def reward(completions: Tensor) -> Tensor:
    return (completions % 2 == 0).float().mean(1)


def score(model: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each completion token's log-probability and entropy, [B, T], with no [B, T, V] logits."""
    hidden = model.model(tokens[:, :-1], use_cache=False).last_hidden_state
    # Position i predicts token i + 1. Padding after an early end would take the target -100.
    return llmc_torch.linear_logprobs_entropy(
        hidden[:, PROMPT_LENGTH - 1 :], model.lm_head.weight, tokens[:, PROMPT_LENGTH:], TEMPERATURE
    )


def grpo_loss(
    logprobs: Tensor, entropy: Tensor, sampled: Tensor, reference: Tensor, advantages: Tensor
) -> Tensor:
    """`sampled` and `reference` are log-probabilities: the rollout's, and the first policy's."""
    ratio = (logprobs - sampled).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    gap = reference - logprobs
    kl = gap.exp() - gap - 1  # an estimate that is never negative
    return (KL_WEIGHT * kl - gain - ENTROPY_WEIGHT * entropy).mean()


def main() -> list[float]:
    """Trains, and returns each rollout's mean reward."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, eos_token_id=None, **sizes)
    policy: Any = LlamaForCausalLM(config)
    first_policy = copy.deepcopy(policy.to(device))
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-2)
    history = []
    for rollout in range(ROLLOUTS):
        prompts = torch.randint(VOCABULARY, (PROMPTS, PROMPT_LENGTH), device=device)
        tokens = policy.generate(
            prompts,
            do_sample=True,
            temperature=TEMPERATURE,
            top_k=0,
            num_return_sequences=GROUP,
            max_new_tokens=COMPLETION_LENGTH,
        )
        # A completion's advantage is its reward, standardized within its prompt's group.
        rewards = reward(tokens[:, PROMPT_LENGTH:]).view(PROMPTS, GROUP)
        spread, mean = torch.std_mean(rewards, dim=1, keepdim=True)
        advantages = ((rewards - mean) / (spread + 1e-4)).view(-1, 1)
        with torch.no_grad():
            sampled, _ = score(policy, tokens)
            reference, _ = score(first_policy, tokens)
        for _update in range(UPDATES_PER_ROLLOUT):
            optimizer.zero_grad()
            grpo_loss(*score(policy, tokens), sampled, reference, advantages).backward()
            optimizer.step()
        history.append(rewards.mean().item())
        print(f"rollout {rollout + 1:2}: mean reward {history[-1]:.2f}")
    return history


if __name__ == "__main__":
    main()
