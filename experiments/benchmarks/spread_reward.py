"""A reward that differs within every group, so that both trainers train on every token."""


def compute_reward(completions: list, **columns: object) -> list[float]:
    return [float(index % 8) for index in range(len(completions))]
