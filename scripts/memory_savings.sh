#!/usr/bin/env bash
# Memory and step time of the fused head against whole logits, for four vocabularies.
#
#   scripts/memory_savings.sh [TRAINING FLAGS]      the default is -e d12 -b 32 -t 1024
#
# With a GPU it trains a few steps on random tokens. Without one it prints the plan's figures.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
llmc=$root/bin/llmc
flags=(-e d12 -b 32 -t 1024 -x 4 -v 0 -s 0 "$@")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# shellcheck source=scripts/shards.sh
source "$root/scripts/shards.sh"

# No byte is above 0x7c, so no id is above 31868.
make_tokens() {
    local tokens=1000000
    shard_header 16 $tokens
    head -c $((2 * tokens)) /dev/urandom | LC_ALL=C tr '\175-\377' '\000-\174\000-\005'
}

# planned FLAGS...: prints MiB and a dash for the time
planned() {
    local bytes
    bytes=$("$llmc" plan --json "${flags[@]}" "$@" 2>/dev/null | sed 's/.*"total_bytes": \([0-9]*\).*/\1/')
    echo "$((bytes >> 20)) -"
}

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
for vocabulary in 32000 50257 128256 256000; do
    fused=$($figures --vocab-size $vocabulary --head fused)
    full=$($figures --vocab-size $vocabulary --head full)
    row $vocabulary "${fused% *}" "${full% *}" $((${full% *} - ${fused% *})) "${fused#* }" "${full#* }"
done
