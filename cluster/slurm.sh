#!/bin/bash
# Starts Ray on every node of a Slurm job, runs one tenfold command, and stops Ray. Submit it from the checkout:
#
#   sbatch --nodes=2 --gpus-per-node=8 --cpus-per-task=64 --mem=0 --time=12:00:00 \
#     cluster/slurm.sh experiment=oprl scale=paper runner.workers=16 run_dir=/shared/oprl
#
# The checkout, run_dir and HF_HOME must be on storage that all nodes share. TENFOLD_COMMAND selects another
# installation. This script is tested on loopback with stand-ins for srun and scontrol, and has never run under Slurm.
#
# Slurm sends SIGTERM 900 s before the time limit. The run then finishes its step, saves a checkpoint and exits with
# status 143, and the same command resumes it. `scancel --batch --signal=TERM JOB` stops it in the same way.
#SBATCH --job-name=tenfold
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:TERM@900
#SBATCH --requeue
#SBATCH --open-mode=append
set -eu

tenfold=${TENFOLD_COMMAND:-.venv/bin/tenfold}
if ! command -v "$tenfold" >/dev/null; then
    echo "There is no $tenfold. Run \`make setup\` and submit from the checkout, or set TENFOLD_COMMAND." >&2
    exit 2
fi
# With exec, tenfold is the batch process, and so it receives the signal.
exec "$tenfold" slurm "$@"
