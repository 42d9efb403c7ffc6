#!/usr/bin/env bash
# Fine-tuning on chats, and llmc chat, on a tiny model.
# shellcheck source=dev/tests/trainer/harness.sh
source dev/tests/trainer/harness.sh

chat() { llmc chat --device cpu --model run "$@"; }

# make_chats [TEMPLATE]: a tokenizer with ChatML's tokens, and chats whose reply repeats a word
make_chats() {
    mkdir tokens
    cp "$root/dev/tests/fixtures/text/qwen.json" tokens/tokenizer.json
    (($# == 0)) || printf %s "$1" >tokens/chat_template.jinja
    sed -i 's/257/483/' llama.json
    local word row='{"messages": [{"role": "user", "content": "%s"}, {"role": "assistant", "content": "%s!"}]}\n'
    # shellcheck disable=SC2059 # the row is a format
    for word in a b a b a b a b; do printf "$row" "$word" "$word"; done >chats.jsonl
    # shellcheck disable=SC2059
    printf "$row" c c >held_out.jsonl
}

a_tuned_model_answers_and_stops() {
    make_chats
    train --tokenizer tokens -i chats.jsonl -j held_out.jsonl -t 64 -x 200 -v 200 -s 200 -o run
    says run/samples.jsonl 'user\nc<|im_end|>\n<|im_start|>assistant\n'
    says run/samples.jsonl '!<|im_end|>"'
    tr -d ' \n' <run/latest/config.json | grep -qE '"eos_token_id":\[480,482\]'
    says run/latest/chat_template.jinja add_generation_prompt
    equal "$(chat --prompt a)" 'a!'
    equal "$(printf '\xef\xbb\xbfb\r\n' | chat)" 'b!'
    equal "$(chat --prompt a --max-tokens 1 2>err)" a
    says err 'cut at 1 tokens, by --max-tokens'
    llmc convert run advised
    echo '{"do_sample": true, "temperature": 9.0}' >advised/generation_config.json
    [[ $(chat -e advised --prompt a --max-tokens 4) != 'a!' ]]
    equal "$(chat -e advised --prompt a --temperature 0)" 'a!'
    echo '{"do_sample": true, "temperature": 9.0, "min_p": 0.99}' >advised/generation_config.json
    equal "$(chat -e advised --prompt a --max-tokens 4)" 'a!'
    refused 2 'the context holds 64' chat --prompt "$(seq 100)"
    refused 2 'the message is empty' chat </dev/null
    printf 'Sch\xf6n' | refused 1 'not UTF-8' chat
}

samples_leave_the_training_as_it_is() {
    make_chats
    train --tokenizer tokens -i chats.jsonl -t 32 -x 4 -o plain
    train --tokenizer tokens -i chats.jsonl -t 32 -x 4 -s 1 -o sampled
    cmp {plain,sampled}/latest/model.safetensors
}

# The two zones are 26 hours apart, so they are never on the same day.
a_resumed_run_keeps_its_date() {
    make_chats "{{ strftime_now('%F') }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    TZ=UTC+12 train --tokenizer tokens -i chats.jsonl -x 4 -n 2 -s 4 -o run
    grep -qE '"--chat-date=[0-9-]{10}"' run/latest/trainer.json
    go_back run resumed 2
    TZ=UTC-14 train_with_only -o resumed -y 1
    same_checkpoint run resumed 4
    llmc tokenize --tokenizer tokens --chat-date 2031-02-03 --out dated chats.jsonl
    llmc tokenize --tokenizer tokens --decode dated_000000.bin >decoded
    says decoded 2031-02-03a
    refused 2 'as YYYY-MM-DD' train --chat-date tomorrow
}

a_model_with_no_template_cannot_chat() {
    train -x 1 -o run
    refused 2 'has no chat template: use llmc generate' chat --prompt a
}

run_tests a_tuned_model_answers_and_stops samples_leave_the_training_as_it_is \
    a_resumed_run_keeps_its_date a_model_with_no_template_cannot_chat
