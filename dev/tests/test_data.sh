#!/usr/bin/env bash
# What the trainer and llmc eval make of -i and -j: which files, which split, and which length.
# shellcheck disable=SC2317 # the tests are called by name
# shellcheck source=dev/tests/trainer/harness.sh
source dev/tests/trainer/harness.sh

# tokens_of ROW: of the last run's "training" or "validation" data
tokens_of() { sed -n "s/^$1 data.*: \([0-9]*\) tokens$/\1/p" out; }
# tokens_in FILE...: as bytes, with a delimiter for each
tokens_in() { echo $(($(cat "$@" | wc -c) + $#)); }
last_validation() { sed -n 's/^val loss //p' out | tail -n 1; }
eval_loss() { llmc eval --device cpu "$@" | cut -d' ' -f2; }
rows() { seq "$@" | sed 's/.*/{"prompt": "Q&", "completion": " A&"}/'; }

every_file_that_is_named_is_read_once() {
    mkdir -p in/deep
    seq 100 >in/a.txt
    seq 200 >in/deep/b.txt
    ln -s nowhere in/unmatched.png
    train -x 1 -i text.txt -i 'in/**/*.txt' -i in/a.txt
    equal "$(tokens_of training)" "$(tokens_in text.txt in/a.txt in/deep/b.txt)"
    says err 'in/a.txt: given twice'
    train -x 1 -v 1 -j in/a.txt -j in/deep
    equal "$(tokens_of validation)" "$(tokens_in in/a.txt in/deep/b.txt)"
}

shards_hide_only_their_own_text() {
    mkdir in
    seq 100 >in/a.txt
    llmc tokenize --out in/set in
    seq 200 >in/b.txt
    train -x 1 -i in
    equal "$(tokens_of training)" "$(tokens_in in/*.txt)"
    says err 'in/a.txt: read only through the shards'
    # Bytes would not mean what the ids of an unknown tokenizer do.
    rm in/set_000000.bin
    shard in/other.bin 16 300 301 302
    refused 2 'needs the tokenizer of in/other.bin' train -i in --vocab-size 400
}

validation_files_are_not_trained_on() {
    mkdir in
    seq 100 >in/a.txt
    seq 200 >in/b.txt
    ln -s in/b.txt link.txt
    train -x 1 -i in -j link.txt
    equal "$(tokens_of training)" "$(tokens_in in/a.txt)"
    train -x 1 -v 1 -i in/b.txt -j link.txt
    equal $(($(tokens_of training) + $(tokens_of validation))) "$(tokens_in in/b.txt)"
    refused 2 'only the validation data' train -i in/b.txt -j in
    llmc tokenize --out all/set in
    refused 2 'was made from a file of the validation data' train -i all -j in/b.txt
    llmc tokenize --out val/set in/b.txt
    train -x 1 -i in -j val
    equal "$(tokens_of training)" "$(tokens_in in/a.txt)"
}

splits_are_known_by_whole_words() {
    local name
    seq 100 >small.txt
    for name in val Valid x-validation2; do
        llmc tokenize --out "test/$name/medieval" text.txt
        llmc tokenize --out "test/$name/contest" text.txt
        llmc tokenize --out "test/$name/$name" small.txt
        llmc tokenize --out "test/$name/x_test" small.txt
        train -x 1 -v 1 -i "test/$name"
        equal "$(tokens_of training) $(tokens_of validation)" "$(tokens_in text.txt text.txt) $(tokens_in small.txt)"
    done
    train -x 1 -i 'test/val/val_*.bin'
    cp small.txt test/val
    echo more >>test/val/small.txt
    refused 2 'may include the held-out data' train -i test/val

    mkdir in
    cp text.txt in/wiki.train.txt
    cp small.txt in/wiki.valid.txt
    for name in a-test-of-will.txt train.py test.py; do echo "$name" >in/$name; done
    train -x 1 -v 1 -i in -i in -o run
    equal "$(tokens_of training)" "$(tokens_in in/a-* in/*.py text.txt)"
    equal "$(tokens_of validation)" "$(tokens_in small.txt)"
    rm in/a-* in/*.py
    equal "$(eval_loss -e run -i in)" "$(eval_loss -e run -i small.txt)"
    llmc tokenize --out set/s in >out 2>err
    says out "$(tokens_in text.txt) tokens"
    says err 'in/wiki.valid.txt: named as held-out data'
}

a_run_is_never_data() {
    mkdir in
    cp text.txt in
    train -x 1 -i in -o in/first -s 1 -g 4
    train -x 1 -i in -o in/second
    echo notes >in/second/console.txt
    rm -r in/first/step_* # which breaks its link
    train -x 2 -i in -o in/second -y 1
    equal "$(tokens_of training)" "$(tokens_in text.txt)"
    rm -r in/second
    train -x 1 -i 'in/**' -o in
    train -x 2 -i 'in/**' -o in -y 1
    equal "$(tokens_of training)" "$(tokens_in text.txt)"
}

a_resumed_run_keeps_its_split() {
    train -x 4 -v 2 -o whole
    local kept
    kept=$(tokens_of training)
    holds "$kept < $(tokens_in text.txt)"
    train -x 2 -v 2 -o parts
    train -x 4 -v 0 -o parts -y 1
    cmp {whole,parts}/step_00000004/model.safetensors
    train -x 5 -t 8 -v 1 -o parts -y 1 --restart-data
    equal "$(tokens_of training)" "$kept"

    train -x 1 -o all
    equal "$(tokens_of training)" "$(tokens_in text.txt)"
    train -x 2 -v 1 -o all -y 1
    says err 'began with nothing held out'
    lacks out 'val loss'
}

validation_equals_eval_directly_and_through_shards() {
    local data direct
    rows 40 >rows.jsonl
    seq 40 | sed 's/.*/{"text": "line &"}/' >lines.jsonl
    for data in rows lines; do
        llmc tokenize --out $data/set --shard-tokens 70 $data.jsonl
        train -x 2 -v 2 -m -1 -j $data.jsonl -o "run-$data"
        direct=$(last_validation)
        holds "$direct > 0 && ($direct - $(eval_loss -e "run-$data" -i $data -t 16)) ^ 2 < 4e-12"
        train -x 2 -v 2 -m 1000 -j $data
        equal "$(last_validation)" "$direct"
        train -x 2 -v 2 -i $data.jsonl -o "direct-$data"
        train -x 2 -v 2 -i $data -o "shards-$data"
        cmp {direct,shards}-$data/step_00000002/model.safetensors
    done
}

the_default_length_grows_to_the_longest_example() {
    sed 's/"max_position_embeddings": 64/"max_position_embeddings": 1500/' llama.json >long.json
    local run=("$trainer" -e long.json -b 1 -x 1 -s 0)
    rows 3 >short.jsonl
    printf '{"prompt": "%01100d", "completion": "A"}\n' 0 >long.jsonl
    printf '{"prompt": "%01600d", "completion": "A"}\n' 0 >longer.jsonl
    "${run[@]}" -i short.jsonl -j long.jsonl -o run >out 2>err
    says out '-t 1152'
    lacks err cut
    "${run[@]}" -i long.jsonl -d 7168 -v 0 >out 2>err
    says err '1 example is longer than -t 1024'
    "${run[@]}" -i long.jsonl -d 5120 -v 0 >out
    says out '-t 1280'
    "${run[@]}" -i longer.jsonl -v 0 >out 2>err
    says err 'training data: 1 example is longer than -t 1500'
    "${run[@]}" -i short.jsonl -j long.jsonl -t 64 >out 2>err
    says err 'validation data: 1 example is longer than -t 64'
    equal "$(eval_loss -e run -i long.jsonl)" "$(eval_loss -e run -i long.jsonl -t 1152)"
    eval_loss -e run -i longer.jsonl 2>err
    says err 'longer.jsonl: 1 example is longer than -t 1500'
}

a_small_fine_tune_gets_shorter_sequences() {
    sed 's/"max_position_embeddings": 64/"max_position_embeddings": 1024/' llama.json >long.json
    train -e long.json -x 1 -o base
    rows 100 >short.jsonl
    printf '{"prompt": "%0150d", "completion": "A"}\n' 0 >long.jsonl
    length() {
        train_with_only -e base -i short.jsonl -b 1 -s 0 "$@"
        sed -n 's/^steps .* x //p' out
    }
    equal "$(length -n 2 -o run)" 64
    go_back run resumed 2
    train_with_only -o resumed -y 1
    cmp {run,resumed}/latest/model.safetensors
    equal "$(length -j long.jsonl)" 192
    equal "$(length --epochs 10)" 128
    equal "$(length -l 2e-5) $(length -x 1) $(length -d 1024) $(length -i text.txt)" '1024 1024 1024 1024'
}

all_the_data_has_one_tokenizer() {
    local fixtures=$root/dev/tests/fixtures/text
    llmc tokenize --tokenizer "$fixtures/gpt2.json" --out gpt2/set text.txt
    llmc tokenize --tokenizer "$fixtures/qwen.json" --out qwen/set text.txt
    train -x 1 --vocab-size 600 -i gpt2 --tokenizer "$fixtures/gpt2.json" -o run
    train -x 2 -i gpt2 -o run -y 1 --vocab-size 600
    refused 1 'qwen/set_000000.bin: was made with another tokenizer' llmc eval -e run -i qwen
    refused 1 'has another tokenizer' train --vocab-size 600 -i gpt2 -j qwen
    refused 1 'has another tokenizer' train --vocab-size 600 -i gpt2 -i text.txt
}

a_model_with_no_tokenizer_knows_that_of_its_shards() {
    local name fixtures=$root/dev/tests/fixtures/text
    for name in gpt2 qwen; do llmc tokenize --tokenizer "$fixtures/$name.json" --out $name/set text.txt; done
    train -x 1 --vocab-size 600 -i qwen -o run
    says run/latest/config.json '"eos_token_id": 480'
    train_with_only -o run -y 1 -x 2
    llmc convert run model
    llmc eval -e model -i qwen
    refused 1 'than the shards that model learned from' llmc eval -e model -i gpt2
    refused 1 'another tokenizer' train -e run -i gpt2
    refused 1 'another tokenizer' train_with_only -o run -y 1 -i gpt2 --restart-data
    train -x 1 -e run -i gpt2 --tokenizer "$fixtures/gpt2.json"
}

chats_keep_to_their_template() {
    local name
    for name in base chat; do
        mkdir $name
        cp "$root/dev/tests/fixtures/text/qwen.json" $name/tokenizer.json
    done
    echo '{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}
        {%- if add_generation_prompt %}assistant: {% endif %}' >chat/chat_template.jinja
    echo '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}' >chat.jsonl
    for name in base chat; do
        llmc tokenize --tokenizer $name --out $name-set/s chat.jsonl
        train -x 1 --tokenizer $name -i $name-set -t 32 -o $name-run
        equal "$(eval_loss -e $name-run -i $name-set)" "$(eval_loss -e $name-run -i chat.jsonl)"
    done
    refused 1 'another chat template' llmc eval -e chat-run -i base-set
    llmc tokenize --tokenizer base --out text/s text.txt
    llmc eval -e chat-run -i text
}

a_changed_shard_stops_the_run_with_a_checkpoint() {
    llmc tokenize --out set/s text.txt
    local status=0
    "$trainer" -e llama.json -i set -b 2 -t 16 -v 0 -s 0 -x 1000000 -o run >out 2>err &
    until grep -q '^step ' out; do
        kill -0 $!
        sleep 0.01
    done
    tr 0-9 1-90 <text.txt | llmc tokenize --out set/s -
    wait $! || status=$?
    equal $status 1
    says err 's_000000.bin: has changed'
    refused 1 'holds other tokens' "$trainer" -o run -y 1
}

an_encoding_is_named_for_training_too() {
    echo 'Schön, sehr schön' >clean.txt
    iconv -f utf-8 -t utf-16 clean.txt >wide.txt
    refused 1 'wide.txt:1: is not UTF-8' train -i wide.txt
    train -i clean.txt -o clean
    train -i wide.txt --encoding utf-16 -o wide
    cmp {clean,wide}/step_00000001/model.safetensors
    equal "$(eval_loss -e wide -i wide.txt --encoding utf-16)" "$(eval_loss -e wide -i clean.txt)"
}

run_tests every_file_that_is_named_is_read_once shards_hide_only_their_own_text \
    validation_files_are_not_trained_on splits_are_known_by_whole_words a_run_is_never_data \
    a_resumed_run_keeps_its_split validation_equals_eval_directly_and_through_shards \
    the_default_length_grows_to_the_longest_example a_small_fine_tune_gets_shorter_sequences \
    all_the_data_has_one_tokenizer a_model_with_no_tokenizer_knows_that_of_its_shards \
    chats_keep_to_their_template a_changed_shard_stops_the_run_with_a_checkpoint \
    an_encoding_is_named_for_training_too
