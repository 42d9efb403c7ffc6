# shellcheck shell=bash
# What the recipes share. Each passes its own arguments on as flags, which win over the recipe's.
#
#   GPUS      how many ranks mpirun starts; by default, one for each visible GPU
#   LAUNCH    a launcher in mpirun's place, such as "srun" or "torchrun --no-python --nproc-per-node 8"
#   PROGRAM   by default, train_gpt2cu
set -euo pipefail

count_gpus() {
    if [[ ${CUDA_VISIBLE_DEVICES:-} ]]; then
        tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | wc -l
    else
        nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU' || true
    fi
}

# launch FLAGS...
launch() {
    local program=${PROGRAM:-$(dirname "${BASH_SOURCE[0]}")/../train_gpt2cu} launcher gpus
    if [[ ! -x $program ]]; then
        echo "$program is absent: run make first" >&2
        exit 1
    fi
    read -ra launcher <<<"${LAUNCH:-}"
    gpus=${GPUS:-$(count_gpus)}
    # Bound to one core each, ranks would tokenize and save slowly.
    if [[ -z ${LAUNCH:-} ]] && ((gpus > 1)); then launcher=(mpirun --bind-to none -np "$gpus"); fi
    exec "${launcher[@]}" "$program" "$@"
}
