"""GRPO on in-memory rows with a Python reward: teach a small model to answer in one word.

Run `python examples/own_data_and_reward.py`. Further arguments are overrides, such as `train.steps=20`.
"""

import sys

import tenfold

ITEMS = [
    "a banana", "grass", "snow", "coal", "the sky", "a lemon", "a tomato", "milk", "an orange", "a frog",
    "a crow", "a strawberry", "chocolate", "a flamingo", "an elephant", "a carrot", "the sea", "a lime",
    "a cherry", "a swan", "butter", "a plum", "ash", "a pumpkin",
]  # fmt: skip
rows = [{"prompt": f"What color is {item}?"} for item in ITEMS]


def reward_brevity(completions, **kwargs):
    """1 for a reply of one word, and less for each further word."""
    return [1 / len(words) if (words := completion.split()) else 0.0 for completion in completions]


result = tenfold.run_experiment(
    "grpo",
    overrides=["train.steps=10", "train.prompts=4", "train.lr=1e-3", "sampling.max_tokens=16", *sys.argv[1:]],
    dataset=rows[:16],
    eval_dataset=rows[16:],
    reward=reward_brevity,
)
print(f"Held-out reward: {result.summary['score_before']:.2f} -> {result.summary['score']:.2f}")
print("Training reward by step:", [round(row["train/reward"], 2) for row in result.metrics if "train/reward" in row])
print(f"The adapter is in {result.model_dir}")
