#!/usr/bin/env bash
# Group level on several GPUs or nodes, with bids_xai installed by pip where all nodes see it.
#
#   sbatch --nodes=2 --gpus-per-node=4 container/torchrun.sbatch BIDS OUT [options for bids_xai]
#
# There is one process for each GPU, unless PROCESSES_PER_NODE gives their number.
#
#SBATCH --job-name=bids_xai
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=12:00:00
set -euo pipefail

bids=${1:?give the BIDS directory} out=${2:?give the output directory}
shift 2

# This script runs on the first node. Jobs that share it each get a port of their own.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${PROCESSES_PER_NODE:-gpu}" \
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-endpoint="$(hostname):$((20000 + SLURM_JOB_ID % 10000))" \
    -m bids_xai "$bids" "$out" group "$@"
