"""What `transformers` computes, to compare the native models with."""

import torch
from transformers import AutoModelForCausalLM

PASSAGE = (
    "The river rose through the night, and by morning the lower fields were a single sheet of brown water. "
    "Nobody in the village could remember a spring like it. The miller moved his flour to the loft, the school "
    "stayed shut, and the ferryman, who had been laughed at for building a second boat, found himself popular.\n\n"
    "def mean(values):\n    if not values:\n        raise ValueError('no values')\n"
    "    return sum(values) / len(values)\n\n"
    "Question: A train covers 180 km in 2.5 hours. What is its average speed?\nAnswer: Speed is distance over time, "
    "so it is 180 / 2.5 = 72 km per hour.\n\nPhotosynthesis turns light, water and carbon dioxide into sugar and "
    "oxygen. It takes place in chloroplasts, whose pigments absorb mostly red and blue light. Le petit marché du "
    "samedi attire des visiteurs de toute la région. Der Zug nach Hamburg hat heute zwanzig Minuten Verspätung."
)


@torch.no_grad()
def expected_logits(name, tokens):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(torch.tensor([tokens])).logits[0]


def mean_kl(expected, actual):
    return (expected.softmax(1) * (expected.log_softmax(1) - actual.log_softmax(1))).sum(1).mean().item()
