defaults:
  - _self_
  - runner: ray
  - experiment: null
  - scale: laptop  # must follow experiment, whose defaults interpolate it: Hydra resolves this list in reverse
  - logger: wandb
  - override hydra/launcher: tenfold
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

# Tenfold, not Hydra, creates the output directories and logs.
hydra:
  output_subdir: null
  run:
    dir: .
  job:
    chdir: false
