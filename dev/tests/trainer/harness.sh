# shellcheck shell=bash
# What the trainer's test scripts share. A test is a function that runs in a folder of its own, with
# the files of make_inputs, and fails at its first failing command.
set -u -o pipefail

root=$PWD
tools=$(realpath -m "${BUILD:-build}/tests")
trainer=$root/${TRAINER:-train_gpt2}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export OMP_NUM_THREADS=1 LC_ALL=C
# shellcheck source=scripts/shards.sh
source "$root/scripts/shards.sh"

make_inputs() {
    echo '{"model_type": "llama", "vocab_size": 257, "hidden_size": 16, "intermediate_size": 16,
        "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1,
        "max_position_embeddings": 64, "tie_word_embeddings": true}' >llama.json
    echo '{"model_type": "gpt2", "vocab_size": 257, "n_embd": 16, "n_layer": 1, "n_head": 2,
        "n_positions": 64, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}' >gpt2.json
    seq 1 7 9000 >text.txt
}

# run_tests FUNCTION...
run_tests() {
    local name status failed=0
    for name in "$@"; do
        mkdir "$scratch/$name"
        (
            set -eE
            trap 'echo "failed at ${BASH_SOURCE[0]}:$LINENO: $BASH_COMMAND" >&2' ERR
            cd "$scratch/$name"
            make_inputs
            "$name"
        ) </dev/null >"$scratch/$name.log" 2>&1
        status=$?
        if ((status != 0)); then
            tail -n 25 "$scratch/$name.log" | sed 's/^/  /'
            echo "FAIL $name"
            failed=1
        else
            grep '^measured: ' "$scratch/$name.log"
            grep "^skip $name" "$scratch/$name.log" || echo "ok $name"
        fi
    done
    return $failed
}

skip() {
    echo "skip ${FUNCNAME[1]}: $1"
    exit 0
}

llmc() { "$root/bin/llmc" "$@"; }

# The -i of a test, which would add to the default one, replaces it: leaves the flags in `all_flags`.
# with_data DEFAULT FLAGS...
with_data() {
    all_flags=("${@:2}")
    [[ " ${all_flags[*]} " == *' -i '* ]] || all_flags=(-i "$1" "${all_flags[@]}")
}

# Later flags win, so a test changes any of these by giving it again.
TINY_MODEL=(-e llama.json -b 2 -t 16 -l 1e-2 -v 0 -s 0)
# shellcheck disable=SC2034 # for the tests that call the trainer themselves
TINY=("${TINY_MODEL[@]}" -i text.txt)
train() {
    with_data text.txt "${TINY_MODEL[@]}" "$@"
    train_with_only "${all_flags[@]}"
}
train_with_only() { "$trainer" "$@" >out 2>err || { local status=$?; cat err; return $status; }; }

# with_fault FAULT CALL COMMAND...: see faults.c.
with_fault() { FAULT=$1 FAULT_AT=$2 trainer=$tools/train_with_faults "${@:3}"; }

# refused STATUS WORDS COMMAND...
refused() {
    local status=0
    "${@:3}" >message 2>&1 || status=$?
    ((status == $1)) && grep -qF -- "$2" message && return
    echo "wanted status $1 and \"$2\" from ${*:3}; got $status: $(cat message)"
    return 1
}

# says FILE WORDS, lacks FILE WORDS, equal GOT WANTED
says() { grep -qF -- "$2" "$1" || { echo "no \"$2\" in: $(cat "$1")" && false; }; }
lacks() { [[ -r $1 ]] && ! grep -F -- "$2" "$1"; }
equal() {
    # A command that crashed also gives the empty string.
    [[ -n $2 ]] || { echo "nothing to compare with: use prints_nothing" && return 1; }
    [[ $1 == "$2" ]] || { echo "got \"$1\", wanted \"$2\"" && false; }
}

# prints_nothing COMMAND...: and succeeds
prints_nothing() {
    local output
    output=$("$@") || { echo "failed: $*" && return 1; }
    [[ -z $output ]] || { echo "$* printed: $output" && false; }
}

# holds CONDITION, on numbers. To awk, a word such as null, nan or inf would be a variable worth 0.
holds() {
    if sed -E 's/[a-z]+\(//g; s/[0-9.]e[-+]?[0-9]//g' <<<"$1" | grep -q '[[:alpha:]]'; then
        echo "not on finite numbers: $1" && return 1
    fi
    awk "BEGIN { exit !($1) }" || { echo "false: $1" && false; }
}

# metric RUN EVENT KEY: a value a line
metric() { sed -n "/\"event\": \"$2\"/s/.*\"$3\": \([^,}]*\).*/\1/p" "$1/metrics.jsonl"; }
saved_steps() { find "$1" -name 'step_*' | sort | sed 's/.*step_0*\(.\)/\1/' | xargs; }

# go_back FROM TO STEP: a copy of a run, as if killed after that step's checkpoint and more logging
go_back() {
    rm -rf "$2"
    cp -r "$1" "$2"
    local path
    for path in "$2"/{step,DONE}_*; do ((10#${path##*_} <= $3)) || rm -r "$path"; done
}

# same_checkpoint RUN RUN STEP: bit for bit, but for the settings that each has stored
same_checkpoint() {
    local step
    step=$(printf step_%08d "$3")
    diff -r -x trainer.json -x checksums.xxh64 {"$1","$2"}/"$step" &&
        diff -I '^    "--' {"$1","$2"}/"$step"/trainer.json
}

# same_run RUN RUN STEP: that checkpoint, and the logs but for their times
same_run() {
    same_checkpoint "$@"
    cmp "$1/main.log" "$2/main.log"
    diff <(sed 's/"seconds".*//' "$1/metrics.jsonl") <(sed 's/"seconds".*//' "$2/metrics.jsonl")
}

# close_metric RUN RUN TOLERANCE EVENT KEY: a value that is missing or not finite is never close.
# Adds the largest difference to the file `differences`.
close_metric() {
    local worst
    equal "$(metric "$1" "$4" step | xargs)" "$(metric "$2" "$4" step | xargs)"
    worst=$(paste <(metric "$1" "$4" "$5") <(metric "$2" "$4" "$5") | awk '
        $1 !~ /^[0-9]/ || $2 !~ /^[0-9]/ { worst = 1e9 }
        { d = $1 > $2 ? $1 - $2 : $2 - $1; if (d > worst) worst = d }
        END { print NR ? worst + 0 : 1e9 }')
    echo "$worst $4/$5" >>differences
    holds "$worst <= $3" || { echo "$4 $5 of $2" && false; }
}

# close_losses RUN RUN TOLERANCE
close_losses() { close_metric "$@" train loss; }

# shard FILE BITS ID...
shard() { { shard_header "$2" $(($# - 2)); little_endian "$2" "${@:3}"; } >"$1"; }

# zero_shard FILE TOKENS: it takes no room on the disk
zero_shard() {
    shard_header 16 "$2" >"$1"
    truncate -s $((1024 + 2 * $2)) "$1"
}
