# shellcheck shell=bash
# Starts ranks on loopback, each for a bounded time, and compares their runs.
# shellcheck source=dev/tests/trainer/harness.sh
source dev/tests/trainer/harness.sh

started=()
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1 \
    OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_pml=ob1 \
    OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo \
    NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 CUDA_VISIBLE_DEVICES=0

LIMIT=(timeout -s KILL 40)
# Twelve sequences a step, of prompts and completions, so that ranks count different numbers of
# targets. Neither 2 nor 3 divides the vocabulary. The low clip keeps rounding errors far below
# AdamW's epsilon: near it, a gradient that cancels to almost 0 would move its weight by chance.
RUN=(-e gpt2.json -b 2 -t 32 -d 384 -x 4 -l 3e-3 -c 0.1 --grad-clip 0.01 -v 0 -s 0
    --precision fp32 -f 0 --rank-timeout 30)

make_inputs() {
    local shape='"vocab_size": 257, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 64'
    echo "{\"model_type\": \"llama\", $shape, \"tie_word_embeddings\": true}" >llama.json
    echo "{\"model_type\": \"qwen3\", $shape, \"tie_word_embeddings\": false}" >untied.json
    echo "{\"model_type\": \"gemma3_text\", $shape, \"sliding_window\": 5}" >gemma.json
    echo '{"model_type": "gpt2", "vocab_size": 257, "n_embd": 64, "n_layer": 2, "n_head": 1,
        "n_positions": 64, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}' >gpt2.json
    for i in {1..300}; do
        echo "{\"prompt\": \"$((i ** (i % 7)))\", \"completion\": \"$((i ** (i % 5))) é漢\"}"
    done >rows.jsonl
}

has_mpi() { [[ ${HAS_MPI:-1} == 1 ]] && command -v mpirun >/dev/null; }
free_port() { echo $((20000 + RANDOM % 10000)); }

# alone RUN FLAGS...
alone() {
    with_data rows.jsonl "${RUN[@]}" -o "$@"
    "${LIMIT[@]}" "$trainer" "${all_flags[@]}" >"$1.out"
}

# under_mpirun RANKS RUN FLAGS... NCCL takes two ranks on one card if it thinks them two machines.
under_mpirun() {
    # shellcheck disable=SC2016
    timeout -k 5 40 mpirun -np "$1" bash -c 'NCCL_HOSTID=$$ exec "$@"' - "$trainer" "${RUN[@]}" -i rows.jsonl -o "${@:2}" >"$2.out"
}

# start_rank RANK FLAGS...: leaves its output in rankN.out and rankN.err, and its id in pidN
start_rank() {
    with_data rows.jsonl "${RUN[@]}" "${@:2}"
    # shellcheck disable=SC2016
    NCCL_HOSTID=rank$1 "${LIMIT[@]}" bash -c 'echo $$ >"$0"; exec "$@"' "pid$1" \
        "$trainer" "${all_flags[@]}" >"rank$1.out" 2>"rank$1.err" &
    started+=($!)
}

# ranks_exit STATUS...: of the ranks started, in their order
ranks_exit() {
    local pid status got=()
    for pid in "${started[@]}"; do
        status=0
        wait "$pid" || status=$?
        got+=("$status")
    done
    started=()
    equal "${got[*]}" "$*" || { tail rank*.err && false; }
}

# by_tcp RANKS RUN FLAGS...
by_tcp() {
    local rank address zeros=()
    address=127.0.0.1:$(free_port)
    for ((rank = 0; rank < $1; rank++)); do
        start_rank $rank -pi tcp -ps "$address" -pn "$1" -pr $rank -o "${@:2}"
        zeros+=(0)
    done
    ranks_exit "${zeros[@]}"
    cp rank0.out "$2.out"
}

# same_steps RUN RUN [NORM_TOLERANCE]
same_steps() {
    close_losses "$1" "$2" 1e-4
    close_metric "$1" "$2" "${3:-1e-4}" train gradient_norm
}

# retrace RUN COPY STEP FLAGS...: one process takes that step again, from RUN's checkpoint before
# it, and adds it to the logs of COPY.
retrace() {
    mkdir -p "$2"
    rm -rf "$2"/{step,DONE}_*
    (($3 == 1)) || cp -r "$(printf '%s/step_%08d' "$1" $(($3 - 1)))" "$2"
    alone "$2" "${@:4}" -x "$3" -y 1
}

sample_of() { sed -n '/^generating:/,/^total/p' "$1.out" | grep -av '^Writing\|^total'; }

# matches_alone LAUNCHER RANKS RUN FLAGS...: against the run "one", made with "${WATCHED[@]}" -m 6
WATCHED=(-v 2 -s 4 -g 8)
matches_alone() {
    "$1" "$2" "$3" "${WATCHED[@]}" -m $((6 / $2)) "${@:4}"
    same_steps one "$3"
    close_metric one "$3" 1e-4 validation loss
    equal "$(sample_of "$3")" "$(sample_of one)"
}

# report_differences [LABEL]: each metric's largest since the last report
report_differences() {
    echo "measured: ${FUNCNAME[1]}${1:+, $1}: largest differences $(sort -gr differences | sort -suk 2 | xargs)"
    rm differences
}
