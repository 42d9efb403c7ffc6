#!/usr/bin/env bash
# Run folders: llmc changes only its own files, keeps what it should, and checks what it reads.
# shellcheck source=dev/tests/trainer/harness.sh
source dev/tests/trainer/harness.sh

damage() { printf '\x01' | dd of="$1" bs=1 seek=$(($(wc -c <"$1") - 2)) conv=notrunc status=none; }

# is_kept_from NAME TEXT: a run refuses `run` once that file is in it, and changes nothing there
is_kept_from() {
    mkdir -p "$(dirname "run/$1")"
    echo "$2" >"run/$1"
    cp -a run before
    refused 1 "${1%%/*} that llmc did not write" train -x 4 -y 1 -o run
    diff -r before run
    rm -r before run
}

a_users_files_under_a_runs_names_are_refused() {
    is_kept_from main.log 'started at noon'
    is_kept_from metrics.jsonl '{"step": 1, "loss": 2}'
    is_kept_from samples.jsonl '{"step": 1, "text": "by chance, a row like ours"}'
    is_kept_from run.json '{"settings": {}}'
    is_kept_from latest global_step100
    is_kept_from DONE_00000004 'by another tool'
    is_kept_from step_00000004/weights.pt 'of another tool'
    is_kept_from step_00000009.tmp/notes.txt mine
}

so_are_those_that_were_put_in_a_run() {
    train -x 2 -o start
    local name
    for name in main.log metrics.jsonl samples.jsonl run.json step_00000004/weights.pt; do
        cp -a start run
        is_kept_from $name '{"text": "mine"}'
    done
}

other_files_live_beside_a_run() {
    echo mine | tee run.json.tmp report.html.tmp config.json >report.html
    train -x 2 -o .
    refused 1 'report.html: exists, and is not a report' llmc report .
    equal "$(cat run.json.tmp report.html.tmp config.json report.html | xargs)" 'mine mine mine mine'
    rm report.html
    llmc report .
    chmod 600 report.html
    llmc report .
    equal "$(stat -c %a report.html) $(cat report.html.tmp)" '600 mine'
    llmc convert . export
    cmp {step_00000002,export}/model.safetensors
}

a_model_never_hides_a_run() {
    train -x 2 -o run
    llmc convert run model
    refused 1 'holds a model, which would hide' train -e model -x 2 -o model
    refused 1 'is one checkpoint' train -x 4 -y 1 -o run/latest
    # Release 0.1 let a run start in a model's folder.
    cp model/* run
    train -x 4 -y 1 -o run
    llmc convert run export
    cmp {run/step_00000004,export}/model.safetensors
}

the_newest_checkpoints_are_kept() {
    train -x 13 -n 2 -nk 2 -nm 4 -o run
    equal "$(saved_steps run)" '4 8 12 13'
    equal "$(find run -name 'DONE_*' | wc -l)" 4
    train -x 6 -n 1 -o resumed
    train -x 30 -n 10 -nk 2 -y 1 -o resumed
    equal "$(saved_steps resumed)" '20 30'
    train -x 31 -n 0 -nk 1 -y 1 -o resumed
    equal "$(saved_steps resumed)" 31
}

a_users_file_in_a_checkpoint_outlives_pruning() {
    train -x 1 -o run
    echo mine >run/latest/model.gguf
    train -x 4 -n 1 -nk 1 -y 1 -o run
    equal "$(saved_steps run)" '1 4'
    equal "$(grep -c 'is kept: run/step_00000001: holds model.gguf' err)" 1
}

latest_links_to_the_newest_checkpoint() {
    train -x 4 -n 2 -o run
    equal "$(readlink run/latest)" step_00000004
    rm run/DONE_00000004
    train -x 2 -y 1 -o run
    equal "$(readlink run/latest)" step_00000002
    cp -rL run copied
    train -x 3 -y 1 -o copied
    says err 'copied/latest is not llmc'
    diff -r copied/{latest,step_00000002}
}

weights_are_verified_by_any_name() {
    train -x 2 -o run
    rm run/latest/optimizer.safetensors
    echo >>run/latest/config.json
    llmc eval -e run/latest -i text.txt >out 2>err
    says err 'config.json has changed since it was saved'
    damage run/latest/model.safetensors
    cp -r run/step_00000002 moved
    local name
    for name in run run/latest run/step_00000002/ moved moved/model.safetensors; do
        refused 1 'does not match its checksum' llmc eval -e $name -i text.txt
    done
    refused 1 'does not match its checksum' llmc convert moved export
    refused 1 'does not match its checksum' llmc generate -e moved
    refused 1 'does not match its checksum' train -e moved -x 1
    rm moved/checksums.xxh64
    llmc convert moved export
}

a_file_that_cannot_be_opened_is_not_damage() {
    train -x 4 -n 2 -o run
    cp -a run before
    local file
    for file in run/step_00000004/*; do
        mv "$file" away
        refused 1 "$file: cannot open" train -x 6 -y 1 -o run
        mv away "$file"
        diff -r before run
    done
    mv run/step_00000004 unmounted
    ln -s absent run/step_00000004
    refused 1 'cannot go on from step 4' train -x 6 -y 1 -o run
    rm run/step_00000004
    train -x 4 -y 1 -o run
    same_run before run 4
}

run_tests a_users_files_under_a_runs_names_are_refused so_are_those_that_were_put_in_a_run \
    other_files_live_beside_a_run a_model_never_hides_a_run the_newest_checkpoints_are_kept \
    a_users_file_in_a_checkpoint_outlives_pruning latest_links_to_the_newest_checkpoint \
    weights_are_verified_by_any_name a_file_that_cannot_be_opened_is_not_damage
