#!/bin/bash
# A sweep as a SLURM array, with one shard for each task:
#     sbatch examples/sweep.slurm examples/sweep.toml runs/pendulum
# The folder must be on a file system that every node sees. After a time limit, submit it again.
#SBATCH --job-name=sweep
#SBATCH --array=1-4
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G
#SBATCH --time=04:00:00
# A pre-empted task is queued again, and goes on from its checkpoint.
#SBATCH --requeue
#SBATCH --open-mode=append
# SIGTERM, two minutes before the time limit, makes the run save.
#SBATCH --signal=B:TERM@120
set -euo pipefail

# As in --array. Fixed, so that resubmitting some tasks (sbatch --array=3) keeps their shards.
shards=4

# Results depend on the thread count.
export OMP_NUM_THREADS="$SLURM_CPUS_PER_TASK"

# exec lets the signal reach the run. --memory is below --mem, and gives every node the same plan.
exec functional-rl sweep "$1" --out "$2" --shard "$SLURM_ARRAY_TASK_ID/$shards" --memory 6G "${@:3}"
