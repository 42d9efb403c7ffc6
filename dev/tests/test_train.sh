#!/usr/bin/env bash
# The trainer's flags, output and bad input.
# shellcheck source=dev/tests/trainer/harness.sh
source dev/tests/trainer/harness.sh

lines_keep_llm_c_formats() {
    train -x 10 -v 5 -m 2 -s 10 -g 8 -o run -u 4 -q 0.1
    local z='\(\+0\.00z\)' n='[0-9]+'
    equal "$(grep -cE "^step [ 0-9]{4}/10 \| loss [0-9]\.[0-9]{6} $z\| norm $n\.[0-9]{4} $z\| \
lr [0-9]\.[0-9]{2}e-0[0-9] \| $n\.[0-9]{2} ms \| 0\.0% bf16 MFU \| $n tok/s$" out)" 10
    equal "$(grep -m1 '^step  ' out | cut -c1-20)" 'step    1/10 | loss '
    equal "$(grep -cE '^val loss [0-9]\.[0-9]{6}$' out)" 3
    says out 'Writing checkpoint at step 10'
    says out 'generating:'
    says out 'total average iteration time: '
    says out 'memory plan for'
    equal "$(grep -cE '^s:[0-9] trl:[0-9]\.[0-9]{4} lr:0\.[0-9]{6} norm:[0-9]+\.[0-9]{2}$' run/main.log)" 10
    equal "$(grep -E '^s:[0-9]+ tel:[0-9]\.[0-9]{4}$' run/main.log | cut -d' ' -f1 | xargs)" 's:0 s:5 s:10'
    says run/main.log 'lr:0.002500'
    equal "$(metric run train tokens | sed -n '1p;$p' | xargs)" '32 320'
    equal "$(metric run validation step | xargs)" '0 5 10'
    train -x 2 --peak-tflops 1e-6
    lacks out ' 0.0% bf16 MFU'
}

the_demo_runs_and_learns() {
    "$trainer" -x 20 -u 5 -b 2 -m 2 -g 20 -o run >out
    says out 'generating:'
    holds "$(metric run validation loss | tail -n 1) < 4.2"
}

runs_repeat_and_seeds_differ() {
    train -x 4 -o first
    train -x 4 -o second -ge 2 -z 1 -pi fs -pf . -pg 4 -pn 1 -pr 0 -f 0 -lg 2 -r 3
    same_run first second 4
    train -x 4 -o third --seed 7
    refused 1 differ same_checkpoint first third 4
}

a_step_is_the_same_however_it_is_computed() {
    train -x 6 -b 4 -o whole
    train -x 6 -b 1 -d 64 -o pieces
    close_losses whole pieces 1e-5
    for head in lean full; do
        train -x 6 -b 4 --head $head --head-workspace 1 -o $head
        close_losses whole $head 1e-5
    done
}

each_option_reaches_the_weights() {
    printf '{"text": "%s"}\n' {100..300} >rows.jsonl
    local flags=(-x 3 -i rows.jsonl) count=0 option
    train "${flags[@]}" -o plain
    for option in --beta1=0.5 --beta2=0.5 --grad-clip=0 --label-smoothing=0.1 --z-loss=0.1 --softcap=1 \
        --document-mask --weight-decay=0.1 --warmup-steps=2 --final-lr-fraction=0 --overfit=1; do
        train "${flags[@]}" $option -o $((++count))
        refused 1 differ cmp {plain,$count}/step_00000003/model.safetensors
    done
}

only_replies_count_across_micro_batches() {
    local i
    for i in {1..40}; do echo "{\"prompt\": \"$((i ** (i % 7)))\", \"completion\": \"$((i ** (i % 5)))\"}"; done >rows.jsonl
    train -x 4 -i rows.jsonl -t 32 -b 4 -o whole
    train -x 4 -i rows.jsonl -t 32 -b 1 -d 128 -o pieces
    close_losses whole pieces 1e-5
    says out '1 file, 40 examples, '
}

overfitting_reads_what_validation_reads() {
    train -x 3 -a 1 -i absent -j text.txt -l 0 -v 3 -m 1 -o run
    equal "$(sed 's/.*l:\([0-9.]*\).*/\1/; s/ .*//' <(cut -d' ' -f2 run/main.log) | uniq | wc -l)" 1
}

one_pass_is_the_default_length() {
    shard all.bin 16 {1..209}
    cp all.bin val.bin
    train -i all.bin -j val.bin -v 100 -m -1
    says out 'step    7/7 '
    train -i all.bin -j val.bin -d 64
    says out 'step    4/4 '
}

a_pass_ends_with_a_partial_step() {
    shard all.bin 16 {1..209} # 13 sequences
    cp all.bin copy.bin
    local flags=(-i all.bin -j copy.bin -l 0)
    train "${flags[@]}" -b 4 -o whole
    equal "$(metric whole train tokens | xargs)" '64 128 192 208'
    train "${flags[@]}" -b 3 -d 480 -o small
    equal "$(metric small train tokens | xargs)" 208
    # At a rate of 0, the one step's loss is the loss on all the data.
    local loss
    loss=$(llmc eval -e small -i all.bin -t 16 --json | sed 's/.*"loss": \([^,]*\).*/\1/')
    holds "($(metric small train loss) - $loss) ^ 2 < 1e-10"
    train "${flags[@]}" -b 4 --epochs 2.5 -o more
    equal "$(metric more train tokens | tail -n 1)" $((33 * 16))
    says out 'one pass          1 file, 13 sequences'
    says out 'passes            2.538'
    train "${flags[@]}" -x 2 --epochs 1
    says out 'step    7/7 '
    train "${flags[@]}" -x 5 --epochs 1 -x 2
    says out 'step    2/2 '
}

validation_scores_each_token_once() {
    shard held.bin 16 {1..150}
    local batches
    for batches in -1 20; do
        train -x 1 -j held.bin -b 4 -v 1 -m $batches -o run$batches
        says <(llmc eval -e run$batches -i held.bin -b 4 -t 16 --json) \
            "\"loss\": $(metric run$batches validation loss | tail -n 1 | cut -c 1-12)"
    done
    shard first.bin 16 {1..65}
    train -x 0 -j held.bin -b 4 -v 1 -m 1 -o one_batch
    train -x 0 -j first.bin -b 4 -v 1 -m -1 -o its_tokens
    equal "$(metric one_batch validation loss)" "$(metric its_tokens validation loss)"
}

large_and_small_vocabularies() {
    shard wide.bin 32 65535 65536 128255 0 65535 65536 128255 0 65535
    train -x 12 --vocab-size 128256 -i wide.bin -b 1 -t 8 -l 0.05 -o run
    holds "$(metric run train loss | head -n 1) > 11.5 && $(metric run train loss | tail -n 1) < 4"
    refused 1 wide.bin train -x 1 --vocab-size 128255 -i wide.bin -b 1 -t 8
    shard narrow.bin 16 0 1 1 0 1
    cp narrow.bin copy.bin
    train -x 2 --vocab-size 2 -i narrow.bin -j copy.bin -t 1 -s 1 -v 1
}

a_validation_shard_one_token_short() {
    shard short.bin 16 {1..32}
    train -x 1 -j short.bin -v 1
    says out 'val loss'
}

a_shard_over_2_gib() {
    zero_shard huge.bin 1500000000
    train -x 8 -i huge.bin -v 8
    says out 'step    8/8 '
}

start_up_reads_no_more_of_larger_shards() {
    [[ -r /proc/self/io ]] || skip 'the system does not count bytes read'
    local size bytes=()
    for size in 10000000 100000000; do
        zero_shard zeros.bin $size
        bytes+=("$(train -x 1 -i zeros.bin -v 1 -o $size && me=$BASHPID && sed -n 's/rchar: //p' "/proc/$me/io")")
    done
    holds "${bytes[1]} < 1.1 * ${bytes[0]} && ${bytes[1]} < 10000000"
}

hellaswag_is_scored_or_said_to_be_absent() {
    train -x 1 -h 1
    says err 'hellaswag_val.bin is absent'
    mkdir -p dev/data/hellaswag
    {
        little_endian 32 20240522 1 1 30
        head -c 1008 /dev/zero
        little_endian 16 65535 30 0 2 4 1 49 1 200 1 201 1 50 1 203
    } >dev/data/hellaswag/hellaswag_val.bin
    train -x 20 -h 1 -v 10 -m 1 -o run
    says out 'HellaSwag: 1/1 = 1.000000'
    equal "$(grep eval run/main.log | xargs)" 's:10 eval:1.0000 s:20 eval:1.0000'
    equal "$(metric run hellaswag accuracy | xargs)" '1 1'
}

wrong_calls_name_the_flag() {
    refused 2 'unknown flag -wd' train -wd 0.1
    refused 2 'unknown flag --step' train --step 1
    refused 2 '-l needs a value' train -l
    refused 2 '--document-mask takes 0|1' train --document-mask=yes
    refused 2 'unexpected argument "b.bin"' train -i a.bin b.bin
    local junk
    for junk in '' x 4x 1.5 ' 4' 1e3; do refused 2 '-b takes a whole number' train -b "$junk"; done
    for junk in nan inf 1e999 3e-4x; do refused 2 '-l takes a number' train -l "$junk"; done
    refused 2 '-b is 0, and must be at least 1' train -b 0
    refused 2 '-x is 99999999999999999999, and must be at most' train -x 99999999999999999999
    refused 2 '-r is 4' train -r 4
    refused 2 '--beta2 is 1' train --beta2 1
    refused 2 '-k takes cosine|linear|constant|wsd|trapezoid' train -k step
    refused 2 '-y takes 0|1' train -y yes
    refused 2 '-d is 33, and must be a multiple' train -d 33
    refused 2 '-d is 0' train -d 0
    refused 2 '-b times -t' train -b 2000000000
    refused 2 '-t is 65, and this model takes at most 64' train -t 65
    refused 2 '-n needs -o' train -n 5
    refused 2 '-y 1 needs -o' train -y 1
    refused 2 'fp8 needs a GPU' train --precision fp8
    refused 2 'bf16 needs a GPU' train --precision bf16
    refused 2 'needs -pr' train -pn 2
    refused 2 'must be below' train -pn 2 -pr 2
    refused 2 'need a rendezvous' train -pn 2 -pr 1
    refused 2 'needs -ps' train -pn 2 -pr 1 -pi tcp
    refused 2 'needs -pf' train -pn 2 -pr 1 -pi fs
    refused 2 'times the ranks' llmc plan -e llama.json -b 2 -t 16 -d 32 --ranks 2
    WORLD_SIZE=many RANK=0 refused 2 WORLD_SIZE train
    refused 2 d13 train -e d13
    refused 2 '-e is needed' "$trainer" -i text.txt
    refused 2 '-i is needed' "$trainer" -e llama.json
    refused 2 'unknown command "trian"' llmc trian
}

bad_files_are_named() {
    shard good.bin 16 {1..100}
    echo '<!DOCTYPE html><html>Not found</html>' >page.bin
    : >empty.bin
    head -c 1100 good.bin >cut.bin
    shard beyond.bin 16 {200..300}
    shard little.bin 16 1
    local file
    for file in page.bin empty.bin cut.bin beyond.bin little.bin absent.bin; do
        refused 1 $file train -i $file -j good.bin
    done
    for file in page.bin empty.bin good.bin; do refused 1 $file train -e $file; done
    refused 1 absent.json train --tokenizer absent.json
    refused 1 'text.txt: cannot make the folder' train -x 1 -o text.txt/run
}

pretrained_weights_never_meet_the_wrong_tokens() {
    shard ids.bin 16 {1..100}
    train -x 1 --vocab-size 300 -i ids.bin -o run
    refused 2 'no tokenizer: give --tokenizer' train -x 1 -e run
    refused 2 '--vocab-size cannot change' train -x 1 -e run --vocab-size 400
}

help_lists_every_flag() {
    "$trainer" --help >usage
    local flag
    for flag in i j e o n nk nm y b t d x l u q k c sl sg v m s g h a f w ge r z lg pi pf ps pn pr pg; do
        grep -qE "^  -$flag, +--[a-z]" usage
    done
    local command
    for command in train plan eval generate; do
        for flag in $(llmc $command --help | sed -n 's/^  [-a-z, ]\{5\}\(--[-a-z0-9]*\).*/\1/p'); do
            grep -q -- "\`${flag}[\` ]" "$root/docs/command-line.md"
        done
    done
}

# planned KEY FLAGS...
planned() { llmc plan --json -e d12 -b 64 "${@:2}" | sed "s/.*\"$1\": \([0-9]*\).*/\1/"; }

the_plan_needs_no_gpu_and_no_data() {
    equal "$(planned parameters -i absent)" 124439808
    equal "$(planned whole_logits_bytes)" $((64 * 1024 * 50257 * 2))
    equal "$(planned total_with_full_head_bytes)" "$(planned total_bytes --head full)"
    equal "$(planned master_weights_bytes -w 0)" 0
    holds "$(planned head_workspace_bytes --vocab-size 256000) <= 2 ^ 30"
    holds "$(planned head_workspace_bytes --head-workspace 300) <= 300 * 2 ^ 20"
    holds "$(planned total_bytes -r 3) < $(planned total_bytes -r 2)"
    equal "$(planned whole_logits_bytes --precision fp8)" "$(planned whole_logits_bytes)"
    says <(llmc plan -e d12 --precision fp8 --json) '"precision": "fp8"'
    llmc plan -e d12 --device cpu >out
    says out fp32
    CUDA_VISIBLE_DEVICES='' "$root/scripts/memory_savings.sh" >out
    says out 'not measurements'
    holds "$(awk '$1 == 256000 { print $4 }' out) > 14000"
    CUDA_VISIBLE_DEVICES='' "$root/scripts/memory_savings.sh" -e gemma3-1b -b 8 -t 2048 >out
    holds "$(awk '$1 == 262144 { print $4 }' out) > 6000"
    CUDA_VISIBLE_DEVICES='' "$root/scripts/memory_savings.sh" -e "$root/dev/reference/checkpoints/gpt2" >out
    equal "$(awk 'END { print $1 }' out)" 67
}

a_run_that_does_not_fit_says_what_would() {
    llmc plan -e d48 -b 128 -r 0 2>err >out
    says err 'this run needs'
    local advice tried=0
    while read -ra advice; do
        llmc plan -e d48 "${advice[@]}" 2>complaint >out
        prints_nothing cat complaint
        tried=$((tried + 1))
    done < <(grep '^  -b' err)
    holds "$tried >= 2"
    says err '-d 131072'
    sed 's/"num_hidden_layers": 1/"num_hidden_layers": 4000/' llama.json >deep.json
    refused 1 'These would fit' train -e deep.json -b 32768 -t 64 -x 1
    refused 2 'raise --head-workspace' llmc plan -e d12 -b 64 --head-workspace 1
    refused 1 'No -b or -r would fit' train -e gpt3:c12288 --vocab-size 16000000 -x 1
}

run_tests lines_keep_llm_c_formats the_demo_runs_and_learns runs_repeat_and_seeds_differ \
    a_step_is_the_same_however_it_is_computed each_option_reaches_the_weights \
    only_replies_count_across_micro_batches overfitting_reads_what_validation_reads \
    one_pass_is_the_default_length a_pass_ends_with_a_partial_step validation_scores_each_token_once \
    large_and_small_vocabularies a_validation_shard_one_token_short \
    a_shard_over_2_gib start_up_reads_no_more_of_larger_shards \
    hellaswag_is_scored_or_said_to_be_absent wrong_calls_name_the_flag bad_files_are_named \
    pretrained_weights_never_meet_the_wrong_tokens help_lists_every_flag \
    the_plan_needs_no_gpu_and_no_data a_run_that_does_not_fit_says_what_would
