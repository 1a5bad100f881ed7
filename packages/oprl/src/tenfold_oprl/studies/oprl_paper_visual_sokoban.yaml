# The paper's VisualSokoban comparison, with its text-only reward model.
overrides: [experiment=oprl, scale=paper, task=visual_sokoban]
arms:
  OPRL:
    overrides: [advantage.model=Qwen/Qwen2.5-7B-Instruct]
  RLOO:
    overrides: [advantage=outcome]
baseline: RLOO
