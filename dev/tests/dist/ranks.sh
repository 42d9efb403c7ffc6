#!/usr/bin/env bash
# Many ranks against one process, on loopback. With TRAINER=train_gpt2cu, two NCCL ranks share the
# first GPU.
# shellcheck disable=SC2317 # run_tests calls the functions
# shellcheck source=dev/tests/dist/launchers.sh
source dev/tests/dist/launchers.sh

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
    prints_nothing cat rank1.out rank1.err
    report_differences
}

a_scaled_embedding_splits_over_ranks() {
    alone one -e gemma.json "${WATCHED[@]}" -m 6
    matches_alone by_tcp 2 split -e gemma.json -z 1 --vocab-parallel
}

adapters_and_offloaded_state_match_one_process() {
    local lora=(-e base/latest --lora-rank 3 --quantize nf4)
    alone base -e llama.json
    alone one "${WATCHED[@]}" -m 6 "${lora[@]}"
    matches_alone by_tcp 2 plain "${lora[@]}"
    matches_alone by_tcp 2 split "${lora[@]}" -z 1 --vocab-parallel
    by_tcp 2 offloaded "${WATCHED[@]}" -m 3 "${lora[@]}" -z 1 --vocab-parallel --offload optimizer
    same_checkpoint split offloaded 4
    lora+=(--lora-targets 'v_proj,embed_tokens,lm_head' --optimizer muon)
    rm -r one
    alone one "${WATCHED[@]}" -m 6 "${lora[@]}"
    matches_alone by_tcp 2 ends "${lora[@]}" -z 1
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

muon_updates_whole_matrices_on_any_ranks() {
    local flags=(--optimizer muon -e llama.json -c 0.1)
    alone one "${flags[@]}" -x 6
    by_tcp 2 replicated "${flags[@]}" -x 6 --grad-clip 0
    by_tcp 2 sharded "${flags[@]}" -x 6 --grad-clip 0 -z 1
    cmp {replicated,sharded}/step_00000006/model.safetensors
    by_tcp 2 two "${flags[@]}" -x 6 -n 3 -z 1
    same_steps one two
    for run in on1 on2 on3; do go_back two $run 3; done
    alone on1 "${flags[@]}" -x 6 -y 1
    by_tcp 2 on2 "${flags[@]}" -x 6 -y 1 -z 1
    same_checkpoint two on2 6
    same_steps one on1
    [[ $trainer != *cu ]] || return 0
    by_tcp 3 on3 "${flags[@]}" -x 6 -y 1 -z 1 --vocab-parallel
    same_steps one on3
}

# Each rank draws its own rows, and gives them their tensor's rate.
the_recipe_resumes_on_any_ranks() {
    local flags=(--recipe fast -e llama.json -x 6)
    alone one "${flags[@]}"
    by_tcp 2 two "${flags[@]}" -n 3 -z 1
    same_steps one two
    for run in on1 on2; do go_back two $run 3; done
    by_tcp 2 on2 "${flags[@]}" -y 1 -z 1
    same_checkpoint two on2 6
    alone on1 "${flags[@]}" -y 1
    same_steps one on1
}

# In bf16, two runs drift apart once one weight rounds the other way, so each step is compared from
# the same checkpoint. The last validation follows each side's own update, which lowers it by 0.1.
each_step_matches_from_the_same_checkpoint() {
    local flags=(-e llama.json -l 1e-3 -v 1) step
    if [[ $trainer == *cu ]]; then flags+=(--precision bf16); fi

    # A split head rounds the logits' gradients differently, each by up to 2^-8 of its value.
    by_tcp 2 split "${flags[@]}" -m 3 -n 1 -x 3 -z 1 --vocab-parallel
    for step in 1 2 3; do retrace split split_alone $step "${flags[@]}" -m 6; done
    same_steps split_alone split 1e-3
    close_metric split_alone split 1e-4 validation loss
    report_differences 'split head'

    # With a whole head, only the order of fp32 sums differs.
    mkdir whole
    cp -r split/step_00000003 whole
    by_tcp 2 whole "${flags[@]}" -m 3 -n 1 -x 6 -z 1 -y 1
    for step in 4 5 6; do retrace whole whole_alone $step "${flags[@]}" -m 6; done
    same_steps whole_alone whole
    close_metric whole_alone whole 1e-4 validation loss
    report_differences 'whole head'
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

    mkdir -p meeting/llmc-0123456789abcdef
    printf 'an old r' >meeting/llmc-hello.1
    printf 'an old run wrote' >meeting/llmc-welcome.2
    for rank in 2 1 0; do
        SLURM_STEP_NUM_TASKS=3 SLURM_PROCID=$rank start_rank $rank -pi fs -pf meeting -z 1 -o srun
    done
    ranks_exit 0 0 0
    says rank0.out 'each of 3 ranks'
    same_steps one srun
    prints_nothing ls meeting

    SLURM_NTASKS=8 SLURM_PROCID=0 alone batch_script
    lacks batch_script.out ranks
}

a_pods_variables_yield_to_mpirun() {
    has_mpi || skip "no MPI"
    WORLD_SIZE=1 RANK=0 under_mpirun 2 run -x 1
    says run.out 'each of 2 ranks'
}

a_command_typed_in_a_slurm_shell_runs_alone() {
    command -v script >/dev/null || skip "no script(1), to make a terminal"
    export SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0 SLURM_PTY_PORT=1
    local command="$trainer ${RUN[*]} -i rows.jsonl -x 1 -pf meeting --rank-timeout 0.2"
    SLURM_TASK_PID=$$ script -qec "$command" /dev/null >out
    lacks out ranks
    refused 1 'rank 1 did not arrive' script -qec "SLURM_TASK_PID=\$\$ $command" /dev/null
}

jobs_on_neighbouring_master_ports_stay_apart() {
    export WORLD_SIZE=2 RANK=0 LOCAL_RANK=0 MASTER_ADDR=127.0.0.1
    MASTER_PORT=$(free_port)
    export MASTER_PORT
    refused 1 "at 127.0.0.1:$((MASTER_PORT + 1009)) " alone run --rank-timeout 0.1
}

a_name_that_other_machines_cannot_reach_is_refused_at_once() {
    export WORLD_SIZE=2 RANK=0 LOCAL_RANK=0 MASTER_ADDR=localhost
    MASTER_PORT=$(free_port)
    export MASTER_PORT
    LOCAL_WORLD_SIZE=1 refused 2 'is a loopback address on rank 0' alone run
    LOCAL_WORLD_SIZE=2 refused 1 'rank 1 did not arrive' alone run --rank-timeout 0.1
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

# The recipes' own flags are parsed, and then give way to a small model's.
recipes_run() {
    has_mpi || skip "no MPI"
    local recipe small=("${RUN[@]}" -i rows.jsonl -j rows.jsonl -u 0 -q 1 -h 0)
    alone one "${small[@]}"
    for recipe in gpt2_124M.sh gpt2_1558M.sh 'finetune_llama.sh rows.jsonl'; do
        # shellcheck disable=SC2086 # a recipe's words
        GPUS=2 PROGRAM=$trainer timeout -k 5 40 "$root"/scripts/$recipe "${small[@]}" -o run >out
        says out 'each of 2 ranks'
        same_steps one run
        rm -r run
    done
}

a_slurm_job_requeues_until_it_is_done() {
    mkdir slurm
    cat >slurm/srun <<'END'
#!/bin/bash
export SLURM_STEP_NUM_TASKS=2
SLURM_PROCID=1 timeout -s KILL 40 "${@:2}" &
SLURM_PROCID=0 timeout -s KILL 40 "${@:2}" && wait $!
END
    printf '#!/bin/sh\necho "$@" >>requeued\n' >slurm/scontrol
    chmod +x slurm/*
    export PATH=$PWD/slurm:$PATH SLURM_JOB_ID=7 PROGRAM=$tools/train_with_faults
    local job=("$root/scripts/slurm_job.sh" "$root/scripts/finetune_llama.sh" rows.jsonl "${RUN[@]}" -o run)
    FAULT=signal FAULT_AT=2 "${job[@]}"
    "${job[@]}"
    refused 1 absent.jsonl "${job[@]}" -i absent.jsonl
    equal "$(cat requeued)" 'requeue 7'
    equal "$(saved_steps run)" '2 4'
}

# ---- Trouble on one rank

# pair FLAGS... [-- RANK 1'S FLAGS...]: rank 1 gets the fault in $fault, if any, at call $at.
# Rank 0 alone reads $first_data, if any.
pair() {
    local flags=(-pn 2 -ps "127.0.0.1:$(free_port)" -o run)
    while (($#)) && [[ $1 != -- ]]; do flags+=("$1") && shift; done
    start_rank 0 -pr 0 "${flags[@]}" ${first_data:+-i "$first_data"}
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

ranks_that_would_drift_apart_are_refused() {
    local change
    for change in '-u 2' '-q 0.5' '-k wsd' '-c 0.5' '--beta1 0.5' '--beta2 0.5' '--grad-clip 0.5' '-sl 3' \
        '-sg 3' '--label-smoothing 0.5' '--z-loss 0.5' '--softcap 9' '-a 1' --document-mask '-r 2' '-nk 1'; do
        # shellcheck disable=SC2086 # a flag and its value
        pair -j rows.jsonl -- $change
        ranks_exit 2 2
        grep -qE -- "rank 1: ${change% *}[: ].* here, but " rank0.err
    done
    sed 's/"n_head": 1/"n_head": 2/' gpt2.json >two_heads.json # with as many parameters
    pair -- -e two_heads.json
    ranks_exit 2 2
    says rank0.err "rank 1: the model's heads: 2 here, but 1 on rank 0"
}

ranks_with_other_tokens_or_weights_are_refused() {
    alone base -x 1
    alone other -x 1 --seed 7
    pair -e base -- -e other
    ranks_exit 2 2
    says rank0.err 'rank 1: the hash of the starting weights'
    sed 's/"1"/"2"/' rows.jsonl >changed.jsonl # with as many tokens
    first_data=rows.jsonl pair -- -i changed.jsonl
    ranks_exit 2 2
    says rank0.err 'rank 1: the hash of the training data'
    head -n 20 rows.jsonl >held.jsonl
    head -n 20 changed.jsonl >held_changed.jsonl
    local flags=(-pn 2 -ps "127.0.0.1:$(free_port)" -v 1)
    start_rank 0 -pr 0 "${flags[@]}" -j held.jsonl
    start_rank 1 -pr 1 "${flags[@]}" -j held_changed.jsonl
    ranks_exit 2 2
    says rank0.err 'rank 1: the hash of the validation data'
}

# The last step leaves the third rank nothing, and so does validation's last batch.
ranks_share_a_partial_step() {
    shard all.bin 16 {0..255} {0..224} # 15 sequences
    cp all.bin copy.bin
    local flags=(-i all.bin -j copy.bin -x -1 -v 1 -m -1)
    alone one "${flags[@]}"
    by_tcp 3 three "${flags[@]}" -z 1 --vocab-parallel
    equal "$(metric three train tokens | xargs)" '384 480'
    same_steps one three
    close_metric one three 1e-4 validation loss
}

a_resume_on_fewer_ranks_takes_the_same_steps() {
    by_tcp 2 two -d -1 -n 2 -z 1 --vocab-parallel
    cp -r two one
    rm -r one/*_00000004
    "$trainer" -o one -y 1 >one.out
    same_steps two one
}

all_ranks_skip_a_step() {
    with_fault nan 2 alone one
    fault=nan at=2 pair
    ranks_exit 0 0
    equal "$(grep -c 'skipping update' rank0.out)" 1
    close_losses one run 1e-4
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
    fault=cut at=2 first_data=good.bin pair -z 1 --vocab-parallel -- -i ids.bin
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
    kill -KILL "$(cat pid1)"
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
        "$trainer" "${RUN[@]}" -i rows.jsonl -o run -x 100000 -n 2 --rank-timeout 2 >out 2>rank0.err &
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

nccl_ranks_meet_by_mpi() {
    has_mpi || skip "no MPI"
    alone one -e untied.json "${WATCHED[@]}" -m 6
    matches_alone under_mpirun 2 run -e untied.json --vocab-parallel
    report_differences
}

if (($# > 0)); then
    run_tests "$@"
elif [[ $trainer == *cu ]]; then
    run_tests nccl_ranks_match_one_process each_step_matches_from_the_same_checkpoint \
        adapters_and_offloaded_state_match_one_process \
        muon_updates_whole_matrices_on_any_ranks nccl_ranks_meet_by_mpi a_rank_that_dies_ends_the_others
else
    run_tests mpi_ranks_match_one_process tcp_ranks_match_with_every_head hellaswag_is_shared_out \
        adapters_and_offloaded_state_match_one_process a_scaled_embedding_splits_over_ranks \
        checkpoints_move_between_rank_counts each_step_matches_from_the_same_checkpoint \
        muon_updates_whole_matrices_on_any_ranks the_recipe_resumes_on_any_ranks \
        launchers_are_read_from_the_environment recipes_run a_slurm_job_requeues_until_it_is_done \
        a_pods_variables_yield_to_mpirun a_command_typed_in_a_slurm_shell_runs_alone \
        jobs_on_neighbouring_master_ports_stay_apart a_name_that_other_machines_cannot_reach_is_refused_at_once \
        a_rank_that_never_comes_is_named rank_0_listens_only_where_told ranks_that_differ_are_refused \
        ranks_that_would_drift_apart_are_refused ranks_with_other_tokens_or_weights_are_refused \
        ranks_share_a_partial_step a_resume_on_fewer_ranks_takes_the_same_steps \
        all_ranks_skip_a_step a_signal_to_one_rank_stops_and_saves_all bad_data_on_one_rank_ends_all \
        a_full_disk_ends_all a_rank_that_dies_ends_the_others an_mpi_rank_that_hangs_ends_the_others
fi
