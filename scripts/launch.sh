# shellcheck shell=bash
# What the recipes share. Each passes its own arguments on as flags, which win over the recipe's.
#
#   GPUS      how many ranks mpirun starts; by default, one for each visible GPU
#   LAUNCH    a launcher in mpirun's place, such as "srun" or "torchrun --no-python --nproc-per-node 8"
#   PROGRAM   by default, train_gpt2cu
set -euo pipefail

# require PROGRAM
require() {
    if [[ ! -x $1 ]]; then
        echo "$1 is absent: run make first" >&2
        exit 1
    fi
}

count_gpus() {
    if [[ ${CUDA_VISIBLE_DEVICES:-} ]]; then
        tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | wc -l
    else
        nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU' || true
    fi
}

# Sets `flags` to its arguments. A repeated -i or -j adds to the first, so the first, which is a
# default, is dropped when there is another.
drop_default_data() {
    local names at places
    flags=("$@")
    for names in '-i|--train-data' '-j|--val-data'; do
        places=()
        for at in "${!flags[@]}"; do
            if [[ ${flags[at]} =~ ^($names)(=|$) ]]; then places+=("$at"); fi
        done
        if ((${#places[@]} > 1)); then flags=("${flags[@]:0:places[0]}" "${flags[@]:places[0]+2}"); fi
    done
}

# launch FLAGS...
launch() {
    local program=${PROGRAM:-$(dirname "${BASH_SOURCE[0]}")/../train_gpt2cu} launcher gpus flags
    require "$program"
    read -ra launcher <<<"${LAUNCH:-}"
    gpus=${GPUS:-$(count_gpus)}
    # Bound to one core each, ranks would tokenize and save slowly.
    if [[ -z ${LAUNCH:-} ]] && ((gpus > 1)); then launcher=(mpirun --bind-to none -np "$gpus"); fi
    drop_default_data "$@"
    exec "${launcher[@]}" "$program" "${flags[@]}"
}
