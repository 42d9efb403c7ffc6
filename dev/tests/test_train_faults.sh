#!/usr/bin/env bash
# A run outlives failing disks, damaged files and numbers that are not finite.
# shellcheck source=dev/tests/trainer/harness.sh
source dev/tests/trainer/harness.sh

# fail_each CALL FLAGS...: from step 2, fails the first such call, then the second, and so on.
# Leaves in `failures` how many there were.
fail_each() {
    for ((failures = 0; ; failures++)); do
        rm -rf run
        cp -r start run
        if with_fault "$1" $((failures + 1)) train "${@:2}" -y 1 -o run >message; then break; fi
        grep -qE '^llmc: .*run.*(No space left|Input/output error)' err
        # The old checkpoint is whole, or a newer one is.
        same_checkpoint start run 2 2>/dev/null || compgen -G 'run/DONE_0000000[45]'
        train "${@:2}" -y 1 -o run
        lacks err 'is damaged:'
        same_checkpoint whole run 5
        [[ $1 == append ]] || same_run whole run 5
        prints_nothing find run -name '*.tmp' -o -name '*.llmc-*'
        equal "$(readlink run/latest)" step_00000005
    done
    lacks err 'fault injected'
}

each_call_of_a_save_may_fail() {
    train -x 2 -o start
    train -x 5 -o whole
    local failures
    fail_each write -x 5
    holds "$failures >= 25"
    fail_each sync -x 5 -n 4 -nk 1
    holds "$failures >= 24"
    fail_each rename -x 5 -n 2 -nk 1
    equal "$failures" 8
    fail_each append -x 5
    equal "$failures" 10
}

a_failed_write_on_the_thread_stops_the_run() {
    refused 1 'step 2 was not saved' with_fault write 4 train -x 100000000 -n 2 -o run
    prints_nothing saved_steps run
}

a_file_size_limit_is_reported() {
    train -x 2 -o run
    (
        ulimit -f 30
        refused 1 'optimizer.safetensors: cannot write: File too large' train -x 4 -y 1 -o run
    )
    equal "$(saved_steps run)" 2
}

an_unwritable_folder_is_refused_at_the_start() {
    ((EUID != 0)) || skip 'root can write anywhere'
    train -x 2 -o run
    chmod 555 run
    refused 1 'Permission denied' train -x 4 -y 1 -o run || { chmod 755 run && false; }
    chmod 755 run
    lacks out 'step  '
}

training_goes_on_during_a_write() {
    train -x 8 -n 5 -o whole
    FAULT_STEP=8 with_fault hold 2 train -x 8 -n 5 -o run # the first rename is run.json's
    says err 'fault injected'
    says out 'checkpoint stall: '
    train -x 5 -o five
    same_checkpoint five run 5
}

cut_in_half() { truncate -s $(($(wc -c <"$1") / 2)) "$1"; }
flip_a_byte() { printf '\x01' | dd of="$1" bs=1 seek=$(($(wc -c <"$1") - 2)) conv=notrunc status=none; }

a_damaged_checkpoint_gives_way_to_the_one_before() {
    train -x 4 -n 2 -o whole
    local file damage
    for file in whole/step_00000004/*; do
        for damage in cut_in_half flip_a_byte; do
            rm -rf run
            cp -r whole run
            $damage "run/${file#whole/}"
            train -x 4 -y 1 -o run
            says err 'step 4 is damaged: run/step_00000004/'
            same_run whole run 4
        done
    done
    flip_a_byte run/step_00000004/model.safetensors
    llmc eval -e run -i text.txt >out 2>err
    says err 'step 4 is damaged'
    flip_a_byte run/step_00000002/optimizer.safetensors
    refused 1 'no checkpoint is sound' train -x 4 -y 1 -o run
}

a_cut_log_line_is_dropped() {
    train -x 4 -o whole
    train -x 2 -o run
    printf 's:' >>run/main.log
    printf '{"step": 1' >>run/metrics.jsonl
    train -x 4 -y 1 -o run
    same_run whole run 4
}

# same_tensors RUN STEP OTHER_STEP
same_tensors() {
    local file
    for file in model optimizer; do
        cmp "$(printf '%s/step_%08d' "$1" "$2")/$file.safetensors" \
            "$(printf '%s/step_%08d' "$1" "$3")/$file.safetensors"
    done
}

a_bad_gradient_reaches_nothing() {
    local poison
    for poison in nan huge; do
        with_fault $poison 3 train -x 4 -n 1 --grad-clip 0 -o $poison
        says out 'skipping update due to a non-finite loss or gradient'
        equal "$(metric $poison train skipped)" '"non_finite"'
        same_tensors $poison 2 3
        refused 1 differ cmp $poison/step_0000000{3,4}/model.safetensors
    done
    equal "$(metric nan train gradient_norm | sed -n 3p)" null
}

bad_steps_in_a_row_stop_the_run() {
    FAULT_UNTIL=11 with_fault nan 3 train -x 20 -o nine
    FAULT_UNTIL=99 refused 1 'stopped at step 12' with_fault nan 3 train -x 20 -n 2 -o ten
    same_tensors ten 2 12
}

overflowed_weights_are_not_saved() {
    refused 1 'have overflowed' train -x 3 -n 1 -l 3e38 -c 3e38 -o run
    prints_nothing saved_steps run
}

bad_data_late_in_a_run_saves_first() {
    zero_shard ids.bin 100000
    refused 1 ids.bin with_fault cut 3 train -i ids.bin -o run
    equal "$(saved_steps run)" 4 # its batch had been read ahead
    equal "$(metric run train step | xargs)" '1 2 3 4'
}

run_tests each_call_of_a_save_may_fail a_failed_write_on_the_thread_stops_the_run \
    a_file_size_limit_is_reported an_unwritable_folder_is_refused_at_the_start \
    training_goes_on_during_a_write a_damaged_checkpoint_gives_way_to_the_one_before \
    a_cut_log_line_is_dropped a_bad_gradient_reaches_nothing bad_steps_in_a_row_stop_the_run \
    overflowed_weights_are_not_saved bad_data_late_in_a_run_saves_first
