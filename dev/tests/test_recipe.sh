#!/usr/bin/env bash
# --recipe fast, and the script that uses it.
# shellcheck source=dev/tests/trainer/harness.sh
source dev/tests/trainer/harness.sh

fast() { train_with_only -e llama.json -i text.txt -b 2 -t 16 -v 0 -s 0 --recipe fast "$@"; }
setting() { sed -n "s/.*\"--$2=\(.*\)\".*/\1/p" "$1/run.json"; }

every_family_learns_more_than_with_adamw() {
    local model rate flags=(-i sources.txt -b 8 -t 32 -x 100 -v 100 -s 0)
    cat "$root"/llmc/model/*.c >sources.txt
    sed -i -E 's/(hidden_size|n_embd)": 16/\1": 48/' llama.json gpt2.json
    sed 's/true/false/' llama.json >untied.json
    sed 's/"llama"/"gemma3_text", "head_dim": 8, "query_pre_attn_scalar": 8/' llama.json >gemma.json
    for model in llama untied gemma gpt2; do
        train_with_only -e $model.json "${flags[@]}" --recipe fast -o $model
        for rate in 1e-2 3e-2; do
            train_with_only -e $model.json "${flags[@]}" -l $rate -u 10 -q 0 -o $model$rate
            holds "$(metric $model validation loss | tail -n 1) + 0.3 < \
                $(metric $model$rate validation loss | tail -n 1)"
        done
    done
}

flags_win_over_the_recipe() {
    fast -x 100 -o own
    equal "$(setting own optimizer) $(setting own schedule) $(setting own warmup-steps)" 'muon trapezoid 2'
    # The rate is level until 70% of the 98 steps after the warm-up are left.
    local rates peak
    mapfile -t rates < <(metric own train learning_rate)
    peak=$(setting own learning-rate)
    holds "(${rates[31]} / $peak - 1) ^ 2 + (${rates[51]} / $peak - 5 / 7) ^ 2 < 1e-12"

    fast -x 100 -o mine -l 0.5 -k cosine --optimizer adamw -c 0
    equal "$(for flag in optimizer schedule learning-rate weight-decay warmup-steps; do
        setting mine $flag
    done | xargs)" 'adamw cosine 0.5 0 2'
}

the_rate_falls_with_width_length_and_a_smaller_step() {
    sed 's/"hidden_size": 16/"hidden_size": 64/' llama.json >wide.json
    fast -x 20 -o usual
    fast -x 20 -o wide -e wide.json
    fast -x 40 -o long
    fast -x 20 -o small -b 1
    holds "(2 * $(setting wide learning-rate) / $(setting usual learning-rate) - 1) ^ 2 < 1e-12"
    holds "$(setting long learning-rate) < $(setting usual learning-rate)"
    holds "$(setting small learning-rate) < $(setting usual learning-rate)"
}

it_resumes_with_what_it_chose() {
    fast -x 6 -n 3 -o whole
    go_back whole resumed 3
    train_with_only -y 1 -o resumed
    same_run whole resumed 6
    go_back whole repeated 3
    fast -x 6 -n 3 -y 1 -o repeated
    same_run whole repeated 6
    fast -x 60 -y 1 -o repeated
    equal "$(setting repeated learning-rate)" "$(setting whole learning-rate)"
}

sequences_start_short() {
    cat "$root"/llmc/model/*.c >text.txt
    sed -i -E 's/(max_position_embeddings": )[0-9]+/\1512/' llama.json
    fast -t 512 -x 10 -n 2 -o whole
    equal "$(setting whole length-warmup)" $((6 * 2 * 512))
    says whole/run.json 'from 128, over 6144 tokens'
    go_back whole resumed 2
    train_with_only -y 1 -o resumed
    same_run whole resumed 10

    # With no learning, the losses show the data: it differs in the warm-up alone.
    fast -t 512 -x 10 -l 0 -o short
    fast -t 512 -x 10 -l 0 -o long --length-warmup 0
    equal "$(paste <(metric short train loss) <(metric long train loss) | awk '{ print $1 == $2 }' | xargs)" \
        '0 0 0 0 0 0 1 1 1 1'

    local tokens
    for tokens in 0 6144; do # a new data order has no warm-up
        go_back whole $tokens 8
        train_with_only -y 1 -o $tokens --seed 1 --restart-data --length-warmup $tokens
    done
    equal "$(metric 0 train loss)" "$(metric 6144 train loss)"
}

it_refuses_weights_that_are_not_its_own() {
    train -x 2 -o plain
    fast -x 2 -o fast
    refused 2 'is for pretraining from scratch' fast -e plain
    refused 2 'is for pretraining from scratch' fast -e plain --lora-rank 2
    refused 2 'cannot train a LoRA adapter' fast --lora-rank 2
    refused 2 'its recipe is none' train_with_only -y 1 -o plain -x 3 --recipe fast
    refused 2 'its recipe is fast' train_with_only -y 1 -o fast -x 3 --recipe none
    train -e fast -x 2
}

the_script_makes_a_model_and_its_report() {
    mkdir 'my notes'
    cp text.txt "$root/README.md" 'my notes'
    GPUS=0 "$root/scripts/pretrain.sh" 'my notes' run -b 1 -t 32 -x 3 -s 0 >out
    equal "$(tail -n 1 out)" run/report.html
    says run/report.html recipe
    llmc generate --model run --prompt 1 >text
    refused 2 usage "$root/scripts/pretrain.sh" 'my notes' -x 3
}

run_tests every_family_learns_more_than_with_adamw flags_win_over_the_recipe \
    the_rate_falls_with_width_length_and_a_smaller_step it_resumes_with_what_it_chose \
    sequences_start_short it_refuses_weights_that_are_not_its_own the_script_makes_a_model_and_its_report
