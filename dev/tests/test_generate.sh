#!/usr/bin/env bash
# llmc generate and llmc eval, on models that have just been trained.
# shellcheck source=dev/tests/trainer/harness.sh
source dev/tests/trainer/harness.sh

generate() { llmc generate --device cpu --model run "$@"; }
score() { llmc eval --device cpu --json "${@:2}" 2>err | sed "s/.*\"$1\": \([^,}]*\).*/\1/"; }

a_learned_text_comes_back_and_ends() {
    printf '{"text": "abcdéfg%.0s"}\n' {1..50} >rows.jsonl
    train -x 150 -i rows.jsonl -o run
    equal "$(generate --prompt ab --temperature 0)" cdéfg
    equal "$(echo ab | generate --temperature 0)" cdéfg
    equal "$(generate --temperature 0)" abcdéfg
    equal "$(generate --prompt f --temperature 0 --ids)" '103 256'
    equal "$(generate --prompt a --temperature 0 --max-tokens 2)" bc
    equal "$(generate --prompt d --temperature 0 --max-tokens 1)" $'\xef\xbf\xbd'
    prints_nothing generate --prompt a --max-tokens 0
    holds "$(score perplexity -e run -i rows.jsonl) < 1.5"
}

draws_follow_the_seed_and_the_filters() {
    train -x 30 -o run
    local flags=(--prompt 12 --max-tokens 20 --ids) greedy
    greedy=$(generate "${flags[@]}" --temperature 0)
    equal "$(generate "${flags[@]}" --top-k 1)" "$greedy"
    equal "$(generate "${flags[@]}" --top-p 0)" "$greedy"
    equal "$(generate "${flags[@]}" --min-p 1)" "$greedy"
    equal "$(generate "${flags[@]}" --seed 1)" "$(generate "${flags[@]}" --seed 1)"
    [[ $(generate "${flags[@]}" --seed 1) != "$(generate "${flags[@]}" --seed 2)" ]]
}

the_context_bounds_the_text() {
    train -x 30 -e gpt2.json -o run
    equal "$(generate --prompt "$(printf %060d 0)" --temperature 0 --ids 2>err | wc -w)" 5
    says err 'context ends after 5 tokens'
    refused 2 '--prompt has 65 tokens' generate --prompt "$(printf %065d 0)"
}

a_model_with_no_tokenizer_prints_ids() {
    shard ids.bin 16 {1..100}
    train -x 1 -i ids.bin -o run
    generate --max-tokens 3 | grep -qE '^[0-9]+( [0-9]+){2}$'
    refused 2 'give --tokenizer' generate --prompt a
}

eval_counts_each_target_once() {
    shard ids.bin 16 {1..97}
    cp ids.bin copy.bin
    train -x 5 -i copy.bin -j ids.bin -v 5 -m 3 -o run
    local loss
    loss=$(score loss --model run --data ids.bin -t 16 -b 4)
    holds "($loss - $(metric run validation loss | tail -n 1)) ^ 2 < 1e-10"
    holds "(log($(score perplexity -e run/step_00000005 -i ids.bin -t 16)) - $loss) ^ 2 < 1e-10"
    equal "$(score tokens -e run -i ids.bin -t 7)" 96
    llmc eval -e run -i ids.bin | grep -qE '^loss [0-9.]+ \| perplexity [0-9.]+ \| 96 tokens$'
}

fine_tuning_starts_from_the_weights() {
    train -x 30 -v 30 -o run
    train -x 1 -v 1 -e run -o tuned
    equal "$(metric tuned validation loss | head -n 1)" "$(metric run validation loss | tail -n 1)"
    cmp run/step_*/tokenizer.json tuned/step_*/tokenizer.json
}

wrong_calls_are_refused() {
    refused 2 '--model is needed' llmc generate
    refused 2 '--data is needed' llmc eval --model run
    refused 2 'no weights' llmc eval --model d12 --data text.txt
    refused 2 '--top-p is 2' generate --top-p 2
    refused 2 '--temperature is -1' generate --temperature -1
}

run_tests a_learned_text_comes_back_and_ends draws_follow_the_seed_and_the_filters \
    the_context_bounds_the_text a_model_with_no_tokenizer_prints_ids eval_counts_each_target_once \
    fine_tuning_starts_from_the_weights wrong_calls_are_refused
