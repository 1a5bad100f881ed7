"""The five stages of RL: problems -> rollout -> reward -> advantage -> loss."""
