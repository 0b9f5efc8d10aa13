#!/usr/bin/env bash
# Participant level as a Slurm job array in Apptainer, all tasks writing to one output directory.
#
#   sbatch --array=0-99 container/array.sbatch IMAGE.sif BIDS OUT [options for bids_xai]
#
# Of N tasks, each takes every Nth person. To finish a run, submit the whole array again.
# Name any other directory that the options refer to in APPTAINER_BIND.
#
#SBATCH --job-name=bids_xai
#SBATCH --cpus-per-task=1
#SBATCH --mem=4G
#SBATCH --time=4:00:00
set -euo pipefail
shopt -s nullglob

fail() { echo "error: $1" >&2 && exit "$2"; }

if (($# < 3)) || [[ -z ${SLURM_ARRAY_TASK_ID:-} ]]; then
    fail "usage: sbatch --array=0-N array.sbatch IMAGE.sif BIDS OUT [options for bids_xai]" 64
fi
if ((SLURM_ARRAY_TASK_MAX - ${SLURM_ARRAY_TASK_MIN:?} + 1 != SLURM_ARRAY_TASK_COUNT)); then
    fail "--array must be one unbroken range, such as 0-99, or people would be left out." 64
fi
image=$1 bids=$(realpath -m "$2") out=$(realpath -m "$3")
shift 3

people=("$bids"/sub-*/)
((${#people[@]})) || fail "$bids has no sub-* directory." 66
first=$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN))
labels=()
for ((i = first; i < ${#people[@]}; i += SLURM_ARRAY_TASK_COUNT)); do
    labels+=("$(basename "${people[i]}")")
done
((${#labels[@]})) || exit 0 # more tasks than people

# --cleanenv hides Slurm's variables, so its limits are passed as options.
limits=(--nprocs "${SLURM_CPUS_PER_TASK:-1}")
if ((${SLURM_MEM_PER_NODE:-0})); then limits+=(--mem-mb "$SLURM_MEM_PER_NODE"); fi
if [[ -n ${BIDS_XAI_MODEL:-} ]]; then export APPTAINERENV_BIDS_XAI_MODEL=$BIDS_XAI_MODEL; fi

mkdir -p "$out"
exec apptainer run --cleanenv --bind "$bids:$bids:ro" --bind "$out:$out:rw" "$image" \
    "$bids" "$out" participant --participant-label "${labels[@]}" "${limits[@]}" "$@"
