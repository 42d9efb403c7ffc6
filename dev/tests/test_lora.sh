#!/usr/bin/env bash
# LoRA, QLoRA and offloading on the command line. dev/reference/test_lora.py compares them with PEFT.
# With TRAINER=train_gpt2cu, they run on a GPU.
# shellcheck disable=SC2317 # run_tests calls the functions
# shellcheck source=dev/tests/trainer/harness.sh
source dev/tests/trainer/harness.sh

make_base() {
    train -e "${1:-llama}.json" -x 3 -o pretrained
    llmc convert pretrained base
}
two_layers() { sed -i -E 's/(layers?"): 1/\1: 2/' llama.json gpt2.json; }
tune() { train -e base --lora-rank 4 "$@"; }
loss_of() { llmc eval -i text.txt -t 16 --device cpu --json -e "$@" | sed 's/.*"loss": \([^,}]*\).*/\1/'; }

a_run_resumes_bit_for_bit() {
    local model quantize
    for model in llama gpt2; do
        for quantize in none nf4; do
            rm -rf pretrained base whole
            make_base $model
            tune -x 6 -n 3 -d 64 --quantize $quantize -o whole
            go_back whole again 3
            (cd / && "$trainer" -y 1 -o "$OLDPWD/again" >/dev/null)
            same_run whole again 6
        done
    done
    equal "$(cd whole/latest && echo ./*.safetensors)" "./adapter_model.safetensors ./optimizer.safetensors"
    lacks whole/latest/optimizer.safetensors embedding
}

recomputation_changes_no_bit() {
    make_base
    tune -x 3 -r 0 --quantize nf4 -o r0
    for level in 1 2 3; do
        tune -x 3 -r $level --quantize nf4 -o r$level
        same_checkpoint r0 r$level 3
    done
}

an_adapter_is_used_and_merged() {
    make_base
    tune -x 20 -o run
    holds "$(loss_of run) < $(loss_of base) - 0.02"
    llmc convert run merged
    holds "($(loss_of merged) - $(loss_of run)) ^ 2 < 1e-10"
    local flags=(--device cpu --prompt 12 --temperature 0)
    equal "$(llmc generate -e run "${flags[@]}")" "$(llmc generate -e merged "${flags[@]}")"
    train -e run/latest -x 10 -o more
    says more/latest/adapter_config.json "\"$(realpath base)\""
    holds "$(loss_of more) < $(loss_of run)"
}

# The models are tied, so a head shares the embedding's adapter, or else comes apart in the merge.
adapters_reach_the_ends_and_single_layers() {
    local model targets flags=(--device cpu --prompt 12 --seed 1)
    two_layers
    while read -r model targets; do
        rm -rf pretrained base run merged
        make_base "$model"
        tune -x 10 -n 5 -d 64 -l 0.01 --optimizer muon --lora-targets "$targets" -o run
        go_back run again 5
        train_with_only -y 1 --lora-targets "$targets" -o again
        same_run run again 10
        holds "$(loss_of run) < $(loss_of base) - 0.02"
        llmc convert run merged
        holds "($(loss_of merged) - $(loss_of run)) ^ 2 < 1e-10"
        equal "$(llmc generate -e run "${flags[@]}")" "$(llmc generate -e merged "${flags[@]}")"
    done <<<$'llama layers.1.*,embed_tokens,lm_head\ngpt2 h.0.attn.*,wte,lm_head\ngpt2 lm_head'
}

an_adapted_head_runs_in_chunks() {
    train -e llama.json --vocab-size 20000 -x 1 -o pretrained
    llmc convert pretrained base
    local limit=1
    [[ $trainer != *cu ]] || limit=33 # cuBLASLt has 32
    seq 40 | sed 's/.*/{"prompt": "a number, please: ", "completion": "&"}/' >rows.jsonl
    local flags=(-i rows.jsonl -t 32 -x 4 -d 128 -v 2 --precision fp32 --lora-targets 'lm_head,v_proj')
    tune "${flags[@]}" --head full -o whole
    tune "${flags[@]}" --head-workspace $limit -o chunks
    grep -qE "of which the head +($limit\.0|$((limit - 1))\.[0-9]) MiB" out
    close_losses whole chunks 1e-5
    close_metric whole chunks 1e-5 validation loss
}

the_default_rate_is_loras() {
    make_base
    train_with_only -e base -i text.txt -b 2 -t 16 -x 2 -v 0 -s 0 --lora-rank 4 --lora-targets q_proj,mlp.down_proj
    says err '-l 0.0002 '
    says out 'rank 4, alpha 8, on self_attn.q_proj mlp.down_proj'
}

a_changed_or_missing_base_is_named() {
    make_base
    tune -x 2 -o run
    mv base original
    refused 1 'its base model cannot be opened' llmc eval -e run -i text.txt
    refused 1 'its base model cannot be opened' train_with_only -y 1 -o run -x 4
    train -e gpt2.json -x 1 -o narrow
    llmc convert narrow base
    refused 1 'adapter_model.safetensors' train_with_only -y 1 -o run -x 4
    rm -r base
    train -x 4 -o other
    llmc convert other base
    refused 1 'has changed since this adapter was trained' llmc eval -e run -i text.txt
    refused 1 'has changed since this adapter was trained' llmc convert run merged
    refused 1 'has changed since this adapter was trained' train_with_only -y 1 -o run -x 4
    [[ ! -e merged ]]
    rm -r base
    ln -s original base
    train_with_only -y 1 -o run -x 4
    equal "$(saved_steps run)" '2 4'
}

wrong_flags_are_refused() {
    two_layers
    make_base
    refused 2 'need --lora-rank' train -e base --lora-alpha 8
    refused 2 '--quantize needs --lora-rank' train -e base --quantize nf4
    refused 2 '"layers.9.*" names no matrix' tune --lora-targets 'q_proj,layers.9.*'
    refused 2 'no base to name' train --lora-rank 4 -o shape
    tune -x 2 -o run
    refused 2 '--lora-rank cannot change an adapter' train -e run --lora-rank 8
    refused 2 '--lora-targets cannot change an adapter' tune -y 1 -o run -x 4 --lora-targets q_proj
    refused 2 '--lora-targets cannot change an adapter' tune -y 1 -o run -x 4 --lora-targets 'layers.0.*'
    refused 1 'its lora_rank was 0, and is now 4' train -y 1 -o pretrained -x 5 --lora-rank 4
}

offloading_changes_no_bit() {
    local name
    for name in adamw muon; do
        train -x 4 -n 2 -c 0.1 --optimizer $name -o $name
        train -x 4 -n 2 -c 0.1 --optimizer $name --offload optimizer -o offloaded_$name
        says out 'and on the host'
        same_run $name offloaded_$name 4
        go_back $name again 2
        train_with_only -y 1 --offload optimizer -o again
        same_run $name again 4
    done
}

planned() { llmc plan -e llama3.1-8b -b 2 -t 2048 --json "${@:2}" | sed "s/.*\"$1\": \([^,}]*\).*/\1/"; }

plans_count_all_three() {
    equal "$(planned trained_parameters --lora-rank 16)" 41943040
    equal "$(planned gradients_bytes --lora-rank 16)" $((4 * 41943040))
    local saved=$(($(planned weights_bytes --lora-rank 16) - $(planned weights_bytes --lora-rank 16 --quantize nf4)))
    holds "(16 - 8 * $saved / 6979321856 - 4.127) ^ 2 < 1e-6" # bits for each weight of the blocks
    # With the 531 MiB of CUDA's context, QLoRA's leanest run stays within 9,000.
    holds "$(planned total_bytes --lora-rank 16 --quantize nf4 -r 3 --head lean) / 2 ^ 20 + 531 <= 9000"
    equal "$(planned offloaded_bytes --offload optimizer)" $((12 * 8030261248))
    equal "$(($(planned total_bytes 2>/dev/null) - $(planned total_bytes --offload optimizer)))" $((12 * 8030261248))
}

advice_fits_the_card() {
    local size flags
    for size in 8 12 24 80; do
        equal "$(planned fits --gpu-memory $size 2>advice$size)" false
        while read -ra flags; do
            equal "$(planned fits --gpu-memory $size "${flags[@]}")" true
        done < <(grep '^  -b' advice$size)
    done
    equal "$(planned fits --gpu-memory 8 -t 8192 2>advice_long)" false
    says advice_long '-b 1 -t 1024 -r 3 -d 16384'
    says advice8 '--offload optimizer --lora-rank 16 --quantize nf4'
    says advice12 '--lora-rank 16 --quantize nf4'
    says advice24 '--lora-rank 16'
    lacks advice24 nf4
    says advice80 '--offload optimizer'
}

run_tests a_run_resumes_bit_for_bit recomputation_changes_no_bit an_adapter_is_used_and_merged \
    adapters_reach_the_ends_and_single_layers an_adapted_head_runs_in_chunks \
    the_default_rate_is_loras a_changed_or_missing_base_is_named wrong_flags_are_refused \
    offloading_changes_no_bit plans_count_all_three advice_fits_the_card
