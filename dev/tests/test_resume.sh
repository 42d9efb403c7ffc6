#!/usr/bin/env bash
# Run folders: what is saved and kept, and how a run goes on.
# shellcheck source=dev/tests/trainer/harness.sh
source dev/tests/trainer/harness.sh

the_last_step_is_always_saved() {
    train -x 3 -o alone
    equal "$(saved_steps alone)" 3
    [[ -f alone/DONE_00000003 ]]
    shard ids.bin 16 {1..100}
    train -x 3 -n 100 -i ids.bin -s 20 -g 1000 -o deep/er
    equal "$(saved_steps deep/er)" 3
    equal "$(grep -A2 generating out | tail -n 1 | wc -w)" 64
    refused 137 'fault injected' with_fault crash 1 train -x 3 -n 100 -s 20 -o crashed
    same_checkpoint alone crashed 3
    rm -r alone/{step_*,DONE_*,latest}
    refused 1 'alone: this run has no checkpoint yet' llmc generate --model alone --prompt a
}

resumes_from_every_step_with_unequal_shards() {
    shard a.bin 16 {0..32}
    shard b.bin 16 {100..132}
    shard c.bin 16 {200..219}
    local flags=(-i '?.bin' -j a.bin -b 2 -t 4 -x 14 -n 1 -v 3 -m 2 -u 3 -q 0 -c 0.1) step
    train "${flags[@]}" -o whole
    for step in {0..14}; do
        go_back whole resumed "$step"
        train "${flags[@]}" -n 0 -y 1 -o resumed
        same_run whole resumed 14
    done
}

make_scaled_llama() {
    sed 's/"llama"/&, "rope_scaling": {"rope_type": "llama3", "factor": 32, "low_freq_factor": 1,\
        "high_freq_factor": 4, "original_max_position_embeddings": 16}/' llama.json >scaled.json
}

make_gemma() {
    sed 's/"llama"/"gemma3_text", "head_dim": 4, "sliding_window": 5/' llama.json >gemma.json
}

every_family_resumes() {
    sed 's/"llama"/"qwen2"/; s/true/false/' llama.json >qwen2.json
    sed 's/"llama"/"qwen3", "head_dim": 4/' llama.json >qwen3.json
    make_scaled_llama
    make_gemma
    local family flags
    for family in gpt2 qwen2 qwen3 scaled gemma; do
        flags=(-e "$family.json" -x 4 -n 2 --tokenizer "$root/dev/tests/fixtures/text/gpt2.json" --vocab-size 2000)
        train "${flags[@]}" -o $family
        go_back $family resumed 2
        train "${flags[@]}" -y 1 -o resumed
        same_run $family resumed 4
    done
}

muon_resumes_from_its_one_moment() {
    local flags=(-x 4 -n 2 -c 0.1) moments=step_00000004/optimizer.safetensors
    train "${flags[@]}" -o adamw
    train "${flags[@]}" -o muon --optimizer muon --muon-momentum 0.8
    go_back muon resumed 2
    train_with_only -y 1 -o resumed
    same_run muon resumed 4
    train "${flags[@]}" -n 0 -o streamed --optimizer muon --muon-momentum 0.8
    same_checkpoint muon streamed 4
    train "${flags[@]}" -o slower --optimizer muon
    refused 1 differ cmp {muon,slower}/$moments
    equal "$(grep -ao '[a-z_]*[.a-z]*.second_moment' muon/$moments | sort | xargs)" \
        "$(echo {attention_norm.weight,final_norm.weight,mlp_norm.weight,token_embedding}.second_moment)"

    # q, k, v and o have 768 weights, and the MLP as many.
    moments_bytes() { sed -n 's/.*"moments_bytes": \([0-9]*\).*/\1/p' "$1/run.json"; }
    equal $(($(moments_bytes adamw) - $(moments_bytes muon))) $((4 * 2 * 768))

    refused 2 'its optimizer is muon' train_with_only -y 1 -o muon -x 6 --optimizer adamw
    refused 2 'its optimizer is adamw' train_with_only -y 1 -o adamw -x 6 --optimizer muon
    train_with_only -y 1 -o muon -x 6
    says out 'momentum 0.8'
}

outliers_are_skipped_after_a_resume_too() {
    local flags=(-x 190 -n 130 -l 1e-6 -sl 1 -sg 1)
    train "${flags[@]}" -o whole
    says out 'skipping update due to loss z-score of'
    says out 'skipping update due to grad z-score of'
    holds "$(grep -m1 skipped whole/metrics.jsonl | tr -d , | cut -d' ' -f2) > 128"
    go_back whole resumed 130
    train "${flags[@]}" -y 1 -o resumed
    same_run whole resumed 190
}

resumes_with_another_batch_and_recomputation() {
    train -x 8 -n 4 -b 4 -o whole
    go_back whole resumed 4
    train -x 8 -b 2 -d 64 -r 3 --head lean -y 1 -o resumed
    close_losses whole resumed 1e-5
}

resumes_on_another_device_and_precision() {
    llmc train --device cuda "${TINY[@]}" -x 0 >out 2>&1 || skip 'no GPU'
    train -x 8 -o cpu
    llmc train "${TINY[@]}" -x 2 -o mixed --precision bf16 >out
    llmc train "${TINY[@]}" -x 4 -o mixed -y 1 --precision fp32 >out
    train -x 6 -o mixed -y 1
    llmc train "${TINY[@]}" -x 8 -o mixed -y 1 --precision bf16 -w 0 >out
    close_losses cpu mixed 0.05
}

a_finished_run_stays_finished_and_can_be_extended() {
    train -x 4 -v 2 -y 1 -o run
    cp -r run before
    train -x 4 -v 2 -y 1 -o run
    lacks out Writing
    same_run before run 4
    refused 2 'raise -x' train -x 3 -y 1 -o run
    train -x 6 -v 2 -o whole
    rm llama.json
    train -x 6 -v 2 -y 1 -o run
    same_run whole run 6
}

changes_are_named() {
    train -x 2 -o run
    cp -r run before
    local again=(-x 4 -y 1 -o run)
    sed 's/"num_hidden_layers": 1/"num_hidden_layers": 2/' llama.json >deeper.json
    refused 1 'its layers was 1, and is now 2' train "${again[@]}" -e deeper.json
    refused 1 'its family was llama, and is now gpt2' train "${again[@]}" -e gpt2.json
    refused 1 'its vocabulary was 257, and is now 300' train "${again[@]}" --vocab-size 300
    refused 1 'had -t 16 --seed 42, and now has -t 8' train "${again[@]}" -t 8
    refused 1 'now has -t 16 --seed 1' train "${again[@]}" --seed 1
    sed -i 's/^8$/9/' text.txt
    refused 1 'text.txt holds other tokens' train "${again[@]}"
    diff -r before run
    train "${again[@]}" --restart-data
    says err 'the data order restarts'
    says run/step_00000004/trainer.json '"next_sequence": 4,'
}

a_changed_window_is_named() {
    make_gemma
    train -e gemma.json -x 1 -o run
    sed -i 's/"sliding_window": 5/"sliding_window": 6/' gemma.json
    refused 1 'its window was 5, and is now 6' train -e gemma.json -x 2 -y 1 -o run
}

changes_of_rope_scaling_are_named() {
    make_scaled_llama
    train -e scaled.json -x 1 -o run
    # named KEY WORDS: after that key of the config becomes 2
    named() {
        sed "s/\"$1\": [0-9]*/\"$1\": 2/" scaled.json >changed.json
        refused 1 "its $2, and is now 2" train -e changed.json -x 2 -y 1 -o run
    }
    named factor 'rope_factor was 32'
    named low_freq_factor 'rope_low_frequency_factor was 1'
    named high_freq_factor 'rope_high_frequency_factor was 4'
    named original_max_position_embeddings 'rope_original_length was 16'
}

a_fresh_run_leaves_an_earlier_one_alone() {
    train -x 4 -n 2 -o run
    cp -r run before
    refused 1 'run: holds an earlier run' train -x 2 --seed 1 -o run
    diff -r before run
    rm -r run/{step,DONE}_*
    refused 1 'run: holds an earlier run' train -x 2 -o run
    refused 1 absent.bin train -x 2 -i absent.bin -o retried
    train -x 2 -o retried
}

markers_choose_the_checkpoint() {
    train -x 6 -n 2 -o whole
    cp -r whole run
    rm run/DONE_00000006
    train -x 6 -y 1 -o run
    says err 'from step 4'
    same_run whole run 6
    [[ -d run/step_00000006.unused1 ]]
    mkdir copied
    cp -r whole/step_00000002 copied
    train -x 6 -y 1 -o copied
    same_checkpoint whole copied 6
}

one_run_at_a_time_and_signals_save() {
    mkfifo lines
    local signal line step
    for signal in INT TERM HUP; do
        env --default-signal=HUP "$trainer" "${TINY[@]}" -x 100000000 -o $signal >lines 2>stopped &
        {
            while read -r line && [[ $line != 'step  '* ]]; do :; done
            refused 1 'another run is using this folder' train -x 1 -y 1 -o $signal || kill -KILL $!
            kill -$signal $!
            cat >rest
        } <lines
        wait $!
        step=$(saved_steps $signal)
        says stopped "with step $step saved"
        train -x "$step" -o whole$signal
        same_run whole$signal $signal "$step"
    done
}

a_signal_lets_the_step_finish() {
    train -x 6 -v 3 -o whole
    with_fault signal 3 train -x 6 -v 3 -o run
    equal "$(saved_steps run)" 3
    train -x 6 -v 3 -y 1 -o run
    same_run whole run 6
}

continues_a_run_of_llm_c() {
    local flags=(-e gpt2.json -a 1 -x 8 -n 2 -q 0)
    train "${flags[@]}" -o whole
    "$tools/to_llm_c_folder" whole/step_00000002 theirs
    "$tools/to_llm_c_folder" whole/step_00000004 theirs
    head -n 5 whole/main.log >theirs/main.log
    cp -r theirs damaged
    train "${flags[@]}" -nk 1 -y 1 -o theirs
    says err 'the data order restarts'
    says err 'from step 4'
    cmp {whole,theirs}/step_00000008/model.safetensors
    cmp {whole,theirs}/step_00000008/optimizer.safetensors
    cmp {whole,theirs}/main.log
    [[ -f theirs/model_00000002.bin && -f theirs/DONE_00000002 ]]

    truncate -s 2000 damaged/state_00000004_00000.bin
    train "${flags[@]}" -y 1 -o damaged
    says err 'step 4 is damaged'
    cmp {whole,damaged}/step_00000008/model.safetensors
}

# The fixture is never made again: it is what release 0.1 wrote, and these are that run's figures.
format_1_still_opens() {
    cp -r "$root/dev/tests/fixtures/checkpoint-format-1" run
    train -e run/step_00000020 -x 23 -y 1 -o run
    local losses
    mapfile -t losses < <(metric run train loss)
    holds "(${losses[0]} - 3.152077) ^ 2 + (${losses[2]} - 2.913720) ^ 2 < 1e-8"
    equal "$(grep recent_losses run/step_00000023/trainer.json | wc -w)" 24
}

# Likewise. The run has a length in passes, gradient accumulation, a softcap and a hold-out.
format_2_still_opens() {
    cp -r "$root/dev/tests/fixtures/checkpoint-format-2" run
    train_with_only -i text.txt -y 1 -o run
    equal "$(metric run train tokens | xargs)" '1344 1408 1472 1504'
    holds "($(metric run train loss | tail -n 1) - 3.858616) ^ 2 < 1e-8"
    holds "($(metric run validation loss) - 3.729585) ^ 2 < 1e-8"
}

run_tests the_last_step_is_always_saved \
    resumes_from_every_step_with_unequal_shards every_family_resumes muon_resumes_from_its_one_moment \
    outliers_are_skipped_after_a_resume_too resumes_with_another_batch_and_recomputation \
    resumes_on_another_device_and_precision a_finished_run_stays_finished_and_can_be_extended \
    changes_are_named changes_of_rope_scaling_are_named a_fresh_run_leaves_an_earlier_one_alone \
    a_changed_window_is_named markers_choose_the_checkpoint one_run_at_a_time_and_signals_save a_signal_lets_the_step_finish \
    continues_a_run_of_llm_c format_1_still_opens format_2_still_opens
