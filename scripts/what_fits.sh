#!/usr/bin/env bash
# Prints the table of docs/training.md: the longest sequence, as a power of two, that each way of
# training fits on each card. It needs no GPU.
#
#   scripts/what_fits.sh [MODEL...]
set -eu -o pipefail

llmc=$(dirname "$0")/../bin/llmc
(($#)) || set -- llama3.2-1b llama3.1-8b

# longest FLAGS...
longest() {
    local length=512 found=no
    while "$llmc" plan "$@" -b 1 -t $length -r 3 --head lean --json 2>/dev/null | grep -q '"fits": true'; do
        found=$length
        length=$((2 * length))
    done
    echo "$found"
}

echo '| Model | Flags | 8 GB | 12 GB | 24 GB | 80 GB |'
echo '|---|---|--:|--:|--:|--:|'
for model in "$@"; do
    "$llmc" plan -e "$model" --gpu-memory 1e6 >/dev/null # for its message, if the model is unknown
    for flags in '' '--offload optimizer' '--lora-rank 16' '--lora-rank 16 --quantize nf4'; do
        row="| $model | ${flags:+\`$flags\`} |"
        for size in 8 12 24 80; do
            # shellcheck disable=SC2086 # the flags are words
            row+=" $(longest -e "$model" $flags --gpu-memory $size) |"
        done
        echo "$row"
    done
done
