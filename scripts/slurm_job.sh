#!/usr/bin/env bash
# Runs a recipe as a Slurm job, a task for each GPU. Five minutes before the time limit the ranks
# get a signal and save, and the job queues itself again. Submit it from a folder that all nodes see.
#
#   sbatch [--nodes N] scripts/slurm_job.sh scripts/gpt2_1558M.sh [TRAINING FLAGS]
#
#SBATCH --job-name=llmc
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=4:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if [[ $# == 0 || -z ${SLURM_JOB_ID:-} ]]; then
    echo "usage: sbatch scripts/slurm_job.sh RECIPE [TRAINING FLAGS]" >&2
    exit 2
fi
meeting=$PWD/.llmc-job-$SLURM_JOB_ID
mkdir -p "$meeting"
trap 'rm -rf "$meeting"' EXIT

# A run that fails ends the job here, since it would only fail again.
LAUNCH='srun --kill-on-bad-exit' "$@" -pi fs -pf "$meeting" 2>&1 | tee "$meeting/output"
if grep -aq '^llmc: stopped by a signal' "$meeting/output"; then scontrol requeue "$SLURM_JOB_ID"; fi
