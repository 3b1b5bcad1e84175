"""Checks a worker's model against plain transformers."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from backends.worker.driving import OtherParity, answer_of, greedy, run_all
from crossdock_backends.worker.sampling import Sampler, Sampling


def assert_scores_match(model, folder, tolerance=2e-4) -> None:
    """Every prompt and answer log-probability, for ragged prompts that run in one batch."""
    chance = random.Random(0)
    sequences = [
        greedy([chance.randrange(256) for _ in range(length)], 6, logprobs=0, score_prompt=True)
        for length in (1, 150, 5, 17, 70)
    ]
    outcomes = run_all(model.stepper, sequences)
    reference = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    for sequence in sequences:
        with torch.no_grad():
            logprobs = reference(torch.tensor([sequence.tokens])).logits[0].log_softmax(-1)
        expected = [logprobs[at, token].item() for at, token in enumerate(sequence.tokens[1:])]
        scores = sequence.prompt_scores + [
            outcome.result.score for outcome in outcomes if outcome.work is sequence
        ]
        assert [score.logprob for score in scores] == pytest.approx(expected, abs=tolerance)


def generate(reference, prompt: list[int], count: int) -> list[int]:
    tokens = torch.tensor([prompt])
    output = reference.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
    )
    return output[0, len(prompt) :].tolist()


def greedy_answers(model, prompts: list[list[int]], count: int) -> list[list[int]]:
    sequences = [greedy(prompt, count) for prompt in prompts]
    run_all(model.stepper, sequences)
    return [answer_of(sequence) for sequence in sequences]


def mixed_answers(model) -> list[list[int]]:
    """Of seeded requests that pick in every way, in one batch, and end at different times."""
    settings = [
        {"temperature": 0},
        {"temperature": 0.8},
        {"top_k": 5, "top_p": 0.8},
        {"temperature": 0, "frequency_penalty": 1, "logit_bias": {7: 3}},
        {"presence_penalty": 2, "repetition_penalty": 1.5, "min_p": 0.1},
    ]
    sequences = [greedy(range(n, 2 + 9 * n), 24 - 4 * n) for n in range(len(settings))]
    for sequence, own in zip(sequences, settings, strict=True):
        sequence.sampler = Sampler(Sampling(seed=1, **own))
    sequences[3].grammar = OtherParity()
    run_all(model.stepper, sequences)
    return [answer_of(sequence) for sequence in sequences]
