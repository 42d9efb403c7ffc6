#!/usr/bin/env bash
# Many ranks against one process, on loopback. With TRAINER=train_gpt2cu, two NCCL ranks share the
# first GPU.
# shellcheck disable=SC2317 # run_tests calls the functions
# shellcheck source=dev/tests/trainer/harness.sh
source dev/tests/trainer/harness.sh

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1 \
    OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_pml=ob1 \
    OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo \
    NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 CUDA_VISIBLE_DEVICES=0

LIMIT=(timeout -s KILL 40)
# Twelve sequences a step, of prompts and completions, so that ranks count different numbers of
# targets. Neither 2 nor 3 divides the vocabulary.
RUN=(-e gpt2.json -i rows.jsonl -b 2 -t 32 -d 384 -x 4 -l 3e-3 -c 0.1 -v 0 -s 0 --precision fp32 -f 0
    --rank-timeout 30)

make_inputs() {
    local shape='"vocab_size": 257, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 64'
    echo "{\"model_type\": \"llama\", $shape, \"tie_word_embeddings\": true}" >llama.json
    echo "{\"model_type\": \"qwen3\", $shape, \"tie_word_embeddings\": false}" >untied.json
    echo '{"model_type": "gpt2", "vocab_size": 257, "n_embd": 64, "n_layer": 2, "n_head": 1,
        "n_positions": 64, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}' >gpt2.json
    for i in {1..300}; do
        echo "{\"prompt\": \"$((i ** (i % 7)))\", \"completion\": \"$((i ** (i % 5))) é漢\"}"
    done >rows.jsonl
}

has_mpi() { [[ ${HAS_MPI:-1} == 1 ]] && command -v mpirun >/dev/null; }
free_port() { echo $((20000 + RANDOM % 10000)); }

# alone RUN FLAGS...
alone() { "${LIMIT[@]}" "$trainer" "${RUN[@]}" -o "$@" >"$1.out"; }

# under_mpirun RANKS RUN FLAGS... NCCL takes two ranks on one card if it thinks them two machines.
under_mpirun() {
    # shellcheck disable=SC2016
    timeout -k 5 40 mpirun -np "$1" bash -c 'NCCL_HOSTID=$$ exec "$@"' - "$trainer" "${RUN[@]}" -o "${@:2}" >"$2.out"
}

# start_rank RANK FLAGS...: leaves its output in rankN.out and rankN.err
start_rank() {
    NCCL_HOSTID=rank$1 "${LIMIT[@]}" "$trainer" "${RUN[@]}" "${@:2}" >"rank$1.out" 2>"rank$1.err" &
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

# close_metric RUN RUN TOLERANCE EVENT KEY
close_metric() {
    local worst
    equal "$(metric "$1" "$4" step | xargs)" "$(metric "$2" "$4" step | xargs)"
    worst=$(paste <(metric "$1" "$4" "$5") <(metric "$2" "$4" "$5") | awk '
        $1 !~ /^[0-9]/ || $2 !~ /^[0-9]/ { worst = 1e9 }
        { d = $1 > $2 ? $1 - $2 : $2 - $1; if (d > worst) worst = d }
        END { print NR ? worst + 0 : 1e9 }')
    echo "$worst" >>differences
    holds "$worst <= $3" || { echo "$4 $5 of $2" && false; }
}

same_steps() {
    close_metric "$1" "$2" "${3:-1e-4}" train loss
    close_metric "$1" "$2" "${3:-1e-4}" train gradient_norm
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

report_differences() { echo "measured: ${FUNCNAME[1]}: largest difference $(sort -g differences | tail -n 1)"; }

# ---- Results

mpi_ranks_match_one_process() {
    has_mpi || skip "no MPI"
    local model ranks
    for model in gpt2 llama untied; do
        rm -rf one run*
        alone one -e $model.json "${WATCHED[@]}" -m 6
        matches_alone under_mpirun 1 run -e $model.json -z 1 --vocab-parallel
        for ranks in 2 3; do
            matches_alone under_mpirun $ranks run${ranks}a -e $model.json
            matches_alone under_mpirun $ranks run${ranks}b -e $model.json -z 1
            matches_alone under_mpirun $ranks run${ranks}c -e $model.json --vocab-parallel
            matches_alone under_mpirun $ranks run${ranks}d -e $model.json -z 1 --vocab-parallel
        done
    done
    report_differences
}

tcp_ranks_match_with_every_head() {
    local flags=(--label-smoothing 0.1 --z-loss 1e-3 --softcap 20)
    alone one "${WATCHED[@]}" -m 6 "${flags[@]}"
    matches_alone by_tcp 2 plain "${flags[@]}" -r 3
    matches_alone by_tcp 3 lean "${flags[@]}" -z 1 --vocab-parallel --head lean -r 2
    matches_alone by_tcp 2 full "${flags[@]}" --vocab-parallel --head full -r 0
    equal "$(cat rank1.out rank1.err)" ''
    report_differences
}

hellaswag_is_shared_out() {
    mkdir -p dev/data/hellaswag
    {
        little_endian 32 20240522 1 70 34
        head -c 1008 /dev/zero
        for i in {1..70}; do little_endian 16 65535 32 "$i" $((i % 4)) 4 2 "$i" 50 1 49 1 50 1 51 1 52; done
    } >dev/data/hellaswag/hellaswag_val.bin
    alone one -h 1 -v 4 -m 1
    by_tcp 3 shared -h 1 -v 4 -m 1
    by_tcp 2 split -h 1 -v 4 -m 1 --vocab-parallel
    close_metric one shared 0 hellaswag accuracy
    close_metric one split 0 hellaswag accuracy
}

checkpoints_move_between_rank_counts() {
    alone one -x 6
    by_tcp 2 two -x 6 -n 3 -z 1 --vocab-parallel
    by_tcp 2 half -x 3 -z 1 --vocab-parallel # with no -n, it is streamed from the ranks
    same_checkpoint two half 3
    equal "$(cd one/step_00000006 && wc -c ./*.safetensors)" "$(cd two/step_00000006 && wc -c ./*.safetensors)"
    for run in on1 on2 on3; do cp -r half $run; done
    alone on1 -x 6 -y 1
    by_tcp 2 on2 -x 6 -y 1 -z 1 --vocab-parallel
    by_tcp 3 on3 -x 6 -y 1 -z 1
    same_checkpoint two on2 6
    same_steps one on1
    same_steps one on3
}

# ---- Launching

launchers_are_read_from_the_environment() {
    local rank port
    alone one
    port=$(free_port)
    for rank in 0 1; do
        WORLD_SIZE=2 RANK=$rank MASTER_ADDR=127.0.0.1 MASTER_PORT=$port SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 \
            start_rank $rank -o torchrun
    done
    ranks_exit 0 0
    says rank0.out 'each of 2 ranks'
    same_steps one torchrun

    mkdir meeting
    printf 'an old r' >meeting/llmc-hello.1
    printf 'an old run wrote' >meeting/llmc-welcome.2
    for rank in 2 1 0; do
        SLURM_STEP_NUM_TASKS=3 SLURM_PROCID=$rank start_rank $rank -pi fs -pf meeting -z 1 -o srun
    done
    ranks_exit 0 0 0
    says rank0.out 'each of 3 ranks'
    same_steps one srun
    equal "$(ls meeting)" ''

    SLURM_NTASKS=8 SLURM_PROCID=0 alone batch_script
    lacks batch_script.out ranks
}

a_rank_that_never_comes_is_named() {
    local flags=(-pn 2 --rank-timeout 0.3 -ps "127.0.0.1:$(free_port)" -pf meeting)
    refused 1 'rank 1 did not arrive at 127.0.0.1' alone run "${flags[@]}" -pi tcp -pr 0
    refused 1 'rank 0 did not arrive at 127.0.0.1' alone run "${flags[@]}" -pi tcp -pr 1
    refused 1 'rank 1 did not arrive in meeting' alone run "${flags[@]}" -pi fs -pr 0
    refused 1 'rank 0 did not arrive in meeting' alone run "${flags[@]}" -pi fs -pr 1
    refused 2 'is not HOST or HOST:PORT' alone run "${flags[@]}" -ps 127.0.0.1:70000 -pr 0
}

rank_0_listens_only_where_told() {
    local port listening=
    port=$(free_port)
    start_rank 0 -pn 2 -pr 0 -ps "127.0.0.1:$port"
    for _ in {1..200}; do
        listening=$(awk -v port="$(printf ':%04X$' "$port")" '$4 == "0A" && $2 ~ port { print $2 }' /proc/net/tcp*)
        [[ -z $listening ]] || break
        sleep 0.05
    done
    equal "${listening%:*}" 0100007F
    echo 'this is no rank of the run' >"/dev/tcp/127.0.0.1/$port"
    start_rank 1 -pn 2 -pr 1 -ps "127.0.0.1:$port"
    ranks_exit 0 0
}

# ---- Trouble on one rank

# pair FLAGS... [-- RANK 1'S FLAGS...]: rank 1 gets the fault in $fault, if any, at call $at.
pair() {
    local flags=(-pn 2 -ps "127.0.0.1:$(free_port)" -o run)
    while (($#)) && [[ $1 != -- ]]; do flags+=("$1") && shift; done
    start_rank 0 -pr 0 "${flags[@]}"
    if [[ ${fault:-} ]]; then
        with_fault "$fault" "${at:-1}" start_rank 1 -pr 1 "${flags[@]}" "${@:2}"
    else
        start_rank 1 -pr 1 "${flags[@]}" "${@:2}"
    fi
}

ranks_that_differ_are_refused() {
    pair -- -b 1
    ranks_exit 2 2
    says rank0.err 'rank 1: -b: 1 here, but 2 on rank 0'
    pair -- -i absent.jsonl
    ranks_exit 1 1
    says rank0.err 'rank 1: absent.jsonl'
}

all_ranks_skip_a_step() {
    with_fault nan 2 alone one
    fault=nan at=2 pair
    ranks_exit 0 0
    equal "$(grep -c 'skipping update' rank0.out)" 1
    close_metric one run 1e-4 train loss
}

a_signal_to_one_rank_stops_and_saves_all() {
    fault=signal at=2 pair -z 1
    ranks_exit 0 0
    says rank0.err 'stopped by a signal, with step 2 saved'
    equal "$(saved_steps run)" 2
}

bad_data_on_one_rank_ends_all() {
    zero_shard good.bin 5000
    cp good.bin ids.bin
    fault=cut at=2 pair -i good.bin -z 1 --vocab-parallel -- -i ids.bin
    ranks_exit 1 1
    says rank0.err 'rank 1: ids.bin'
    equal "$(saved_steps run)" 2
    alone run -i good.bin -y 1
}

a_full_disk_ends_all() {
    local flags=(-pn 2 -ps "127.0.0.1:$(free_port)" -o run -z 1)
    with_fault write 4 start_rank 0 -pr 0 "${flags[@]}"
    start_rank 1 -pr 1 "${flags[@]}"
    ranks_exit 1 1
    says rank1.err 'rank 0: the checkpoint of step 4 was not saved'
}

await_checkpoint() {
    for _ in {1..600}; do
        [[ ! -e run/DONE_00000002 ]] || return 0
        sleep 0.05
    done
    false
}

a_rank_that_dies_ends_the_others() {
    pair -x 100000 -n 2 -nk 50 -z 1 --rank-timeout 8
    await_checkpoint
    kill -KILL "$(cat "/proc/${started[1]}/task/${started[1]}/children" | xargs)"
    ranks_exit 1 137
    says rank0.err 'llmc: rank 0: '
    local last
    last=$(find run -name 'DONE_*' | sort | tail -n 1 | sed 's/.*_0*//')
    alone run -y 1 -x $((last + 1)) 2>err
    says err "from step $last"
}

an_mpi_rank_that_hangs_ends_the_others() {
    has_mpi || skip "no MPI"
    # shellcheck disable=SC2016
    timeout -k 5 40 mpirun -np 2 bash -c 'echo $$ >"pid${OMPI_COMM_WORLD_RANK:-$PMI_RANK}"; exec "$@"' - \
        "$trainer" "${RUN[@]}" -o run -x 100000 -n 2 --rank-timeout 2 >out 2>rank0.err &
    started+=($!)
    await_checkpoint
    kill -STOP "$(cat pid1)"
    ranks_exit 1
    says rank0.err 'rank 0: another rank has not answered for 2 s'
}

# ---- Two NCCL ranks. Each start takes seconds, so each run covers several things.

nccl_ranks_match_one_process() {
    alone one "${WATCHED[@]}" -m 6
    matches_alone by_tcp 2 plain
    matches_alone by_tcp 2 sharded -z 1 --vocab-parallel
    report_differences
}

nccl_ranks_match_in_bf16_and_resume() {
    local flags=(-e llama.json --precision bf16 -x 6)
    alone one "${flags[@]}"
    by_tcp 2 two "${flags[@]}" -z 1 --vocab-parallel -x 3
    by_tcp 2 two "${flags[@]}" -z 1 -y 1
    same_steps one two 5e-2
    report_differences
}

nccl_ranks_meet_by_mpi() {
    has_mpi || skip "no MPI"
    alone one -e untied.json "${WATCHED[@]}" -m 6
    matches_alone under_mpirun 2 run -e untied.json --vocab-parallel
    report_differences
}

started=()
if (($# > 0)); then
    run_tests "$@"
elif [[ $trainer == *cu ]]; then
    run_tests nccl_ranks_match_one_process nccl_ranks_match_in_bf16_and_resume nccl_ranks_meet_by_mpi \
        a_rank_that_dies_ends_the_others
else
    run_tests mpi_ranks_match_one_process tcp_ranks_match_with_every_head hellaswag_is_shared_out \
        checkpoints_move_between_rank_counts launchers_are_read_from_the_environment \
        a_rank_that_never_comes_is_named rank_0_listens_only_where_told ranks_that_differ_are_refused \
        all_ranks_skip_a_step a_signal_to_one_rank_stops_and_saves_all bad_data_on_one_rank_ends_all \
        a_full_disk_ends_all a_rank_that_dies_ends_the_others an_mpi_rank_that_hangs_ends_the_others
fi
