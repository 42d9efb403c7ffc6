#!/usr/bin/env bash
# Memory and step time of the fused head against whole logits.
#
#   scripts/memory_savings.sh -e MODEL [TRAINING FLAGS]    such as -e gemma3-1b -b 8 -t 2048
#   scripts/memory_savings.sh [TRAINING FLAGS]             -e d12 -b 32, with four vocabularies
#
# With a GPU it trains a few steps on random tokens. Without one it prints the plan's figures.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
llmc=$root/bin/llmc
flags=(-e d12 -b 32)
vocabularies=(32000 50257 128256 256000)
for flag in "$@"; do
    case $flag in
    -e | --model | --model=*) flags=() vocabularies=(own) ;;
    --vocab-size | --vocab-size=*) vocabularies=(own) ;;
    esac
done
flags+=(-x 4 -v 0 -s 0 "$@")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# shellcheck source=scripts/shards.sh
source "$root/scripts/shards.sh"

# from_plan KEY FLAGS...
from_plan() { "$llmc" plan --json "${flags[@]}" "${@:2}" 2>/dev/null | sed "s/.*\"$1\": \([0-9]*\).*/\1/"; }

# An id is two bytes, so it is at most 257 times the largest byte; and it is below 32,000.
make_tokens() {
    local tokens=$((4 * $(from_plan batch_size) * $(from_plan sequence_length) + 1))
    local largest=$((($(from_plan vocab_size) - 1) / 257)) bytes='' byte
    for byte in {0..255}; do printf -v bytes '%s\\%03o' "$bytes" $((byte % (largest < 124 ? largest + 1 : 125))); done
    shard_header 16 $tokens
    head -c $((2 * tokens)) /dev/urandom | LC_ALL=C tr '\000-\377' "$bytes"
}

# planned FLAGS...: prints MiB and a dash for the time
planned() { echo "$(($(from_plan total_bytes "$@") >> 20)) -"; }

# measured FLAGS...: prints MiB and milliseconds
measured() {
    if "$llmc" train --device cuda -i "$scratch/tokens.bin" "${flags[@]}" "$@" >"$scratch/log" 2>&1; then
        awk '/^device memory in use/ { mib = $5 } /^median step time/ { ms = $4 } END { print mib, ms }' \
            "$scratch/log"
    elif grep -q 'this run needs' "$scratch/log"; then
        planned "$@" | sed 's/ -$/ no-fit/'
    else
        cat "$scratch/log" >&2
        return 1
    fi
}

if [[ ! -x $llmc ]]; then
    echo "$llmc is absent: run make first" >&2
    exit 1
fi
"$llmc" plan "${flags[@]}" >"$scratch/plan"
if "$llmc" train --device cuda -e demo -i "$0" -t 8 -x 0 -v 0 -s 0 >"$scratch/log" 2>&1; then
    figures=measured
    make_tokens >"$scratch/tokens.bin"
    echo "Measured: device memory in use, and the median step time. Flags: ${flags[*]}"
    echo "A run that does not fit shows its planned memory."
else
    figures=planned
    cat "$scratch/log" >&2
    echo "No GPU: these are the planned figures for an H100, not measurements. Flags: ${flags[*]}"
fi

row() { printf '%10s %10s %10s %10s %10s %10s\n' "$@"; }
row vocabulary 'fused MiB' 'full MiB' 'saved MiB' 'fused ms' 'full ms'
for vocabulary in "${vocabularies[@]}"; do
    [[ $vocabulary == own ]] || flags+=(--vocab-size "$vocabulary")
    fused=$($figures --head fused)
    full=$($figures --head full)
    row "$(from_plan vocab_size)" "${fused% *}" "${full% *}" $((${full% *} - ${fused% *})) "${fused#* }" "${full#* }"
done
