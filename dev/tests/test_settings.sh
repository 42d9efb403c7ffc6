#!/usr/bin/env bash
# A run remembers its settings, and those that it is not given suit its model.
# shellcheck source=dev/tests/trainer/harness.sh
source dev/tests/trainer/harness.sh

resume() { train_with_only -y 1 -o "$@"; }

# No flag keeps its default, and nothing that the run began with is left but its data.
the_folder_alone_goes_on_exactly() {
    mkdir 'in [here]'
    cd 'in [here]'
    make_inputs
    cp "$root/dev/tests/fixtures/text/gpt2.json" tokenizer.json
    seq 500 >held.txt
    train -i 'te*.txt' -j held.txt --tokenizer tokenizer.json -b 3 -t 8 -d 48 --document-mask --seed 7 -x 6 \
        -l 0.0123456789 -u 2 -q 0.3 -k linear -c 0.1 --beta1 0.8 --beta2 0.9 --grad-clip 0.5 -sl 5 -sg 6 \
        --label-smoothing 0.1 --z-loss 0.01 --softcap 3.3 -n 3 -v 2 -m 1 -s 3 -g 5 -r 2 --head lean -o ../whole
    rm llama.json tokenizer.json
    cd ..
    go_back whole run 3
    resume run
    lacks err changes
    same_run whole run 6
    cmp {whole,run}/step_00000006/trainer.json
    cmp {whole,run}/samples.jsonl
    says <(llmc plan -o run -y 1) '-b 3 -t 8 -r 2 --head lean'
    says <(llmc report run -o -) '/in [here]/llama.json</td>'
    says <(llmc report run -o -) '--label-smoothing=0.1'
}

every_flag_is_stored_but_those_of_one_start() {
    train -x 1 -j text.txt -o run
    local flag unstored=()
    for flag in $("$trainer" --help | sed -n 's/^  [-a-z, ]\{5\}\(--[-a-z0-9]*\).*/\1/p'); do
        grep -qF -- "\"$flag=" run/step_00000001/trainer.json || unstored+=("$flag")
    done
    # Those before --out have no value in this run.
    equal "${unstored[*]}" "--encoding --tokenizer --chat-date --vocab-size --lora-rank --lora-alpha \
--lora-targets --epochs --out --resume --restart-data \
--profile --ranks --rank --gpus-per-node --init-method --init-address --init-folder --rank-timeout --gelu-fusion"
}

a_given_flag_overrides_and_is_printed_and_kept() {
    train -x 2 --document-mask -o run
    resume run -x 3 -l 5e-3 --document-mask=0 -b 2
    equal "$(grep changes err)" 'llmc: --document-mask changes from 1 to 0
llmc: --steps changes from 2 to 3
llmc: --learning-rate changes from 0.01 to 0.005'
    resume run -x 4
    says out 'lr 5.00e-03'
    mv text.txt moved.txt
    refused 1 text.txt resume run -x 5
    resume run -x 5 -i moved.txt
    says err "--train-data changes from $PWD/text.txt to $PWD/moved.txt"
}

a_run_with_no_checkpoint_starts_again_as_it_began() {
    train -x 3 -o whole
    go_back whole run 0
    resume run
    same_run whole run 3
    go_back whole other 0
    resume other -e whole -i text.txt -x 1 -v 0 -s 0
    says out 'lr 2.00e-05'
}

the_demo_resumes_as_the_demo() {
    train_with_only -x 2 -n 1 -b 1 -t 8 -v 0 -s 0 -o whole
    go_back whole run 1
    resume run
    same_run whole run 2
}

a_length_in_passes_outlives_a_new_batch_size() {
    shard all.bin 16 {0..255} {0..240} # 31 sequences
    cp all.bin copy.bin
    train -i all.bin -j copy.bin --epochs 2 -q 0 -n 10 -o whole
    local batch
    for batch in 1 5; do
        go_back whole run$batch 10
        resume run$batch -b $batch
        equal "$(metric run$batch train tokens | tail -n 1)" $((62 * 16))
        equal "$(metric run$batch train learning_rate | sed -n 11p)" "$(metric whole train learning_rate | sed -n 11p)"
    done
    close_losses whole run1 1e-4 # its steps kept their size, by gradient accumulation
    says err '--step-tokens changes from 32 to 80'
    refused 2 'raise --epochs' resume whole --epochs 1
    resume whole --epochs 3
    equal "$(metric whole train tokens | tail -n 1)" $((93 * 16))
}

a_gpus_run_goes_on_on_the_cpu() {
    train -x 1 -o whole
    go_back whole run 0
    sed -i 's/--device=cpu/--device=cuda/; s/--precision=auto/--precision=bf16/' run/run.json
    resume run --device cpu
    says err '--device changes from cuda to cpu'
    says err '--precision changes from bf16 to auto'
}

a_later_releases_setting_is_refused() {
    train -x 1 -o run
    go_back run later 0
    sed -i 's/--seed=/--colour=/' later/run.json
    refused 1 '--colour=42 is no setting' resume later
    sed -i 's/--colour=/--out=/' later/run.json
    refused 1 '--out=42 is no setting' resume later
}

the_softcap_travels_with_the_model() {
    train -e gpt2.json -x 5 --softcap 0.5 -o run
    llmc convert run folder
    score() { llmc eval -i text.txt -e "$@"; }
    local capped
    capped=$(score run --softcap 0.5)
    says <(echo "$capped") loss
    equal "$(score run)" "$capped"
    equal "$(score folder)" "$capped"
    [[ $(score run --softcap 0) != "$capped" ]]
    train -e folder -x 1 -o tuned
    says tuned/step_00000001/config.json '"llmc_logit_softcap": 0.5'
    refused 1 softcap llmc convert run model.bin
}

trained_weights_get_a_fine_tuning_rate() {
    train -e gpt2.json -x 1 -o base
    llmc convert base base.bin
    shard ids.bin 16 {1..100}
    # rates FLAGS...: of steps 1, 2 and 20
    rates() {
        train_with_only -i ids.bin -b 1 -t 8 -v 0 -s 0 -x 20 "$@"
        sed -n 's/^step.* lr \([^ ]*\).*/\1/p' out | sed -n '1p;2p;$p' | xargs
    }
    equal "$(rates -e base -n 1 -o tuned)" '1.00e-05 2.00e-05 2.14e-06'
    says err '-l 2e-05 -u 2 -q 0.1'
    go_back tuned resumed 1
    resume resumed
    same_run tuned resumed 20
    equal "$(rates -e base -u 0 -q 1)" '2.00e-05 2.00e-05 2.00e-05'
    equal "$(rates -e base -l 3e-4)" '3.00e-04 3.00e-04 3.00e-04'
    equal "$(rates -e base.bin)" '3.00e-04 3.00e-04 3.00e-04'
    equal "$(rates -e gpt2.json)" '3.00e-04 3.00e-04 3.00e-04'
}

a_new_model_takes_a_larger_tokenizers_vocabulary() {
    local flags=(--tokenizer "$root/dev/tests/fixtures/text/gpt2.json" -o run -y 1) vocabulary
    train -x 1 "${flags[@]}"
    vocabulary=$(sed -n 's/.*"vocab_size": \([0-9]*\).*/\1/p' run/step_00000001/config.json)
    holds "$vocabulary > 257"
    train -x 2 "${flags[@]}"
    says <(llmc plan "${TINY[@]}" "${flags[@]:0:2}" --json) "\"vocab_size\": $vocabulary,"
    says <(llmc plan -e d12 "${flags[@]:0:2}" --json) '"vocab_size": 50257,'
}

format_1_keeps_its_rate_and_never_becomes_the_demo() {
    cp -r "$root/dev/tests/fixtures/checkpoint-format-1" run
    refused 2 'give the flags that it began with' resume run
    cp -r run alone
    # The rows that release 0.1 wrote in that run's run.json, but for -x.
    echo '{"settings": {"model": "llama.json, from scratch", "steps": "23 of 32 tokens, in 1 x 2 x 16",
        "learning rate": "0.01, cosine, warm-up 0, final fraction 1",
        "AdamW": "betas 0.9 and 0.95, weight decay 0, clip 1", "llmc": "0.1.0"}}' >run/run.json
    resume run -i text.txt
    lacks err changes
    says out 'model             llama.json'
    train -e alone/step_00000020 -x 23 -y 1 -o alone
    same_checkpoint alone run 23
    # Its one pass ends with the last whole step, of the 5,958 tokens that were not held out.
    cp -r "$root/dev/tests/fixtures/checkpoint-format-1" pass
    train -e pass/step_00000020 -y 1 -o pass
    equal "$(saved_steps pass)" '20 186'
}

run_tests the_folder_alone_goes_on_exactly every_flag_is_stored_but_those_of_one_start \
    a_given_flag_overrides_and_is_printed_and_kept a_run_with_no_checkpoint_starts_again_as_it_began \
    the_demo_resumes_as_the_demo a_length_in_passes_outlives_a_new_batch_size \
    a_gpus_run_goes_on_on_the_cpu a_later_releases_setting_is_refused the_softcap_travels_with_the_model \
    trained_weights_get_a_fine_tuning_rate a_new_model_takes_a_larger_tokenizers_vocabulary \
    format_1_keeps_its_rate_and_never_becomes_the_demo
