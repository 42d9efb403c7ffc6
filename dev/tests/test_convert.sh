#!/usr/bin/env bash
# llmc convert, and model folders as they go wrong.
# shellcheck source=dev/tests/trainer/harness.sh
source dev/tests/trainer/harness.sh

copy() { cp -r "$root/dev/reference/checkpoints/$1" model; }
set_key() { sed -i "s/\"$1\": [^,]*/\"$1\": $2/" model/config.json; }
is_refused() { refused 1 "$1" llmc convert model export && [[ -z $(find . -name '*export*') ]]; }

# index FILE: moves the weights to a.safetensors, and writes an index that puts them all in FILE.
index() {
    [[ -f model/a.safetensors ]] || mv model/model.safetensors model/a.safetensors
    grep -aoE '"(model|lm_head)\.[a-z_.0-9]+"' model/a.safetensors | sed "s|\$|: \"$1\"|" |
        paste -sd , | sed 's/.*/{"weight_map": {&}}/' >model/model.safetensors.index.json
}

exports_still_match_the_references() {
    local family
    for family in gpt2 llama qwen3 gemma3; do
        local original=$root/dev/reference/checkpoints/$family
        llmc convert --dtype fp32 "$original" "$family.wide"
        "$root/test_gpt2" "$family.wide" "$original/reference.safetensors"
        llmc convert --dtype bf16 "$family.wide" "$family.narrow"
        llmc convert "$original" "$family.same"
        diff -r "$family.narrow" "$family.same"
    done
}

llm_c_files_round_trip() {
    train -e gpt2.json -x 2 -o run
    llmc convert run first.bin
    llmc convert first.bin folder
    cmp run/step_00000002/model.safetensors folder/model.safetensors
    llmc convert folder second.bin
    cmp first.bin second.bin
}

the_tokenizer_travels() {
    copy qwen3
    echo '{"eos_token_id": 5}' >model/generation_config.json
    echo template >model/chat_template.jinja
    cp "$root/dev/tests/fixtures/text/gpt2.json" model/tokenizer.json
    llmc convert model deep/export/
    for file in generation_config.json chat_template.jinja tokenizer.json; do
        cmp {model,deep/export}/$file
    done
    says deep/export/config.json '"eos_token_id": 2,'
    llmc convert --tokenizer "$root/dev/tests/fixtures/text/gpt2.json" model other
    equal "$(cd other && echo *)" \
        "config.json generation_config.json model.safetensors tokenizer.json tokenizer_config.json"
    echo '{"model": {"type": "Unigram"}}' >model/tokenizer.json
    llmc convert model unread
    cmp {model,unread}/tokenizer.json
}

# Without one, transformers rebuilds the tokenizer as that of the model's family.
a_tokenizer_gets_a_config_or_keeps_its_own() {
    local lone=$root/dev/tests/fixtures/text/llama3.json repository=hub/models--a--b
    train -e gpt2.json --vocab-size 512 --tokenizer "$lone" -x 1 -o run
    says run/step_00000001/tokenizer_config.json '"tokenizer_class": "PreTrainedTokenizerFast"'
    says run/step_00000001/tokenizer_config.json '"eos_token": "<|end_of_text|>"'
    mkdir -p $repository/{refs,snapshots/c0ffee}
    echo c0ffee >$repository/refs/main
    cp "$lone" $repository/snapshots/c0ffee/tokenizer.json
    echo '{"tokenizer_class": "Its"}' >$repository/snapshots/c0ffee/tokenizer_config.json
    HF_HUB_CACHE=hub llmc convert --tokenizer a/b run export
    cmp "$lone" export/tokenizer.json
    equal "$(cat export/tokenizer_config.json)" '{"tokenizer_class": "Its"}'
}

llm_c_tokenizers_are_known_by_content() {
    copy llama
    { little_endian 32 20240328 2 1 0 && head -c 1008 /dev/zero && printf '\1a'; } >old.vocabulary
    llmc convert --tokenizer old.vocabulary model export
    equal "$(cd export && echo *)" "config.json gpt2_tokenizer.bin model.safetensors"
}

nothing_is_overwritten_or_left_behind() {
    copy llama
    touch taken.bin
    refused 1 'model: already holds' llmc convert model model
    refused 1 'taken.bin: already exists' llmc convert model taken.bin
    refused 1 'any family but GPT-2' llmc convert model export.bin
    refused 2 'no weights' llmc convert d12 export
    (
        trap '' XFSZ
        ulimit -f 100
        is_refused 'model.safetensors: cannot write'
    )
}

other_formats_are_not_faked() {
    copy llama
    refused 2 'convert_hf_to_gguf.py FOLDER --outfile new/model.GGUF' llmc convert model new/model.GGUF
    refused 2 'name a folder' llmc convert model new/model.safetensors
    [[ ! -e new ]]
    llmc convert model folder.gguf/
}

an_empty_folder_is_filled_where_it_is() {
    copy llama
    llmc convert model fresh
    mkdir -m 2750 private
    mkdir here
    ln -s private link
    llmc convert model link
    equal "$(stat -c %a private)" 2750
    diff -r fresh private
    (cd here && llmc convert ../model . && [[ -f config.json ]])
    ln -s nowhere broken
    refused 1 'broken: already exists' llmc convert model broken
}

# start_big DESTINATION: a conversion of 4 GB of zeros, frozen once it has begun to write
start_big() {
    { little_endian 32 20240326 3 8 1000000 1 8 1024 1000000 && head -c 992 /dev/zero; } >big.bin
    truncate -s $((1024 + 4 * 1024 * (1000000 + 8 + 12 * 1024 + 15))) big.bin
    "$root/bin/llmc" convert big.bin "$1" &
    until [[ $(find . -path '*.llmc-draft/model.safetensors') ]]; do kill -0 $!; done
    kill -STOP $!
}

signals_and_second_copies_leave_all_or_nothing() {
    copy llama
    llmc convert model whole
    mkdir out empty
    local destination status
    for destination in out/new empty; do
        start_big $destination
        refused 1 'another llmc is writing it' llmc convert model $destination || kill -KILL $!
        kill -TERM $! && kill -CONT $!
        wait $! || status=$?
        equal "$status" 143
        prints_nothing ls -A ${destination%/new}

        start_big $destination
        kill -KILL $!
        wait $! || true
        [[ ! -e $destination/config.json ]]
        llmc convert model $destination
        diff -r whole $destination
        prints_nothing find . -name '*.llmc-*'
    done
}

foreign_files_are_named() {
    echo '<!DOCTYPE html>' >page.bin
    touch empty.bin
    shard tokens.bin 16 1 2 3
    refused 1 'page.bin: is not an llm.c GPT-2 model file: its 16 bytes start with "<!DOCTYPE html>."' llmc convert page.bin a
    refused 1 'it is empty' llmc convert empty.bin a
    refused 1 'it is a token shard' llmc convert tokens.bin a
    copy llama
    truncate -s -1 model/model.safetensors
    is_refused 'cut short'
    echo 'version https://git-lfs.github.com/spec/v1' >model/model.safetensors
    is_refused 'is not a safetensors file: its 43 bytes start with "version https://git-lfs'
    mv model/{model.safetensors,pytorch_model.bin}
    is_refused 'PyTorch pickle'
    rm model/pytorch_model.bin
    is_refused 'name its config.json'
}

tensors_must_fit_the_config() {
    copy llama
    set_key tie_word_embeddings true
    is_refused 'lm_head.weight differs from the embedding'
    set_key num_hidden_layers 3
    is_refused 'has no tensor "model.layers.2.'
    set_key num_hidden_layers 1
    is_refused 'has no place in the model'
    set_key num_key_value_heads 3
    is_refused 'k_proj.weight" has the shape [128, 48], where config.json gives [192, 48]'
    rm -r model
    copy qwen3
    set_key tie_word_embeddings false
    is_refused 'has no tensor "lm_head.weight"'
}

special_ids_survive() {
    copy llama
    set_key pad_token_id 7
    set_key eos_token_id '[3, 4]'
    sed -i '/bos_token_id/d; s/^{/{"note": [NaN, -Infinity],/' model/config.json
    llmc convert model export
    zero_shard ids.bin 1000
    train -e model -i ids.bin -x 1 -o run
    local config
    for config in {export,run/step_00000001}/config.json; do
        equal "$(grep _token_id "$config" | xargs)" 'bos_token_id: 1, eos_token_id: [3, 4], pad_token_id: 7,'
    done
}

# rename SED_SCRIPT: changes the tensors' names.
rename() {
    local file=model/model.safetensors bytes header
    bytes=$(od -An -tu4 -N4 $file)
    header=$(head -c $((8 + bytes)) $file | tail -c +9 | sed -E "$1")
    { little_endian 32 ${#header} 0 && printf %s "$header" && tail -c +$((9 + bytes)) $file; } >renamed
    mv renamed $file
}

wrappers_in_names_are_dropped() {
    copy llama
    llmc convert model plain
    rename 's/"(model|lm_head)\./"module._orig_mod.\1./g; s/\.mlp\./._checkpoint_wrapped_module.mlp./g'
    llmc convert model unwrapped
    diff -r plain unwrapped
    rename 's/"module\./"student./g'
    is_refused 'have names such as "student.'
}

an_adapter_is_never_ignored() {
    copy llama
    mkdir alone
    echo '{"peft_type": "IA3"}' | tee {model,alone}/adapter_config.json
    local name
    for name in model model/model.safetensors alone alone/adapter_config.json; do
        refused 1 '"peft_type" is "IA3"' llmc convert $name export
    done
    rm model/adapter_config.json
    rename 's/q_proj/q_proj.lora_A/g'
    is_refused 'belongs to a LoRA adapter'
}

untrained_embeddings_are_named() {
    sed -i 's/"num_hidden_layers": 1/"num_hidden_layers": 8, "rms_norm_eps": 1e-20/' llama.json # as if deep
    train -x 1 -l 1e-9 -o run
    llmc convert run model
    local file=model/model.safetensors row=$((16 * 4)) tensor
    tensor=$(grep -aoE 'embed_tokens[^}]*"data_offsets": ?\[[0-9]+' $file | grep -oE '[0-9]+$')
    dd if=/dev/zero of=$file bs=1 count=$row conv=notrunc \
        seek=$((8 + $(od -An -tu4 -N4 $file) + tensor + 64 * row)) # "@"
    train -e model -x 1
    yes @@@@@@@@@@@@@@@@x | head -n 500 >at.txt || true
    refused 1 'token 64 @, whose embedding row is untrained' train -e model -i at.txt -x 3 -b 16 -l 1e-9
}

an_index_stays_in_its_folder() {
    copy llama
    index a.safetensors
    "$root/test_gpt2" model
    local name
    for name in ../model/a.safetensors "$PWD/model/a.safetensors" config.json; do
        index "$name"
        is_refused 'is not the name of a .safetensors file in its folder'
    done
    index b.safetensors
    is_refused 'b.safetensors: cannot open'
}

run_tests exports_still_match_the_references llm_c_files_round_trip the_tokenizer_travels \
    other_formats_are_not_faked an_empty_folder_is_filled_where_it_is \
    signals_and_second_copies_leave_all_or_nothing \
    a_tokenizer_gets_a_config_or_keeps_its_own llm_c_tokenizers_are_known_by_content \
    nothing_is_overwritten_or_left_behind foreign_files_are_named tensors_must_fit_the_config \
    special_ids_survive wrappers_in_names_are_dropped an_adapter_is_never_ignored \
    untrained_embeddings_are_named an_index_stays_in_its_folder
