#!/usr/bin/env bash
# llmc report, the progress line and --profile. dev/report/ has the tests that need a browser.
# shellcheck source=dev/tests/trainer/harness.sh
source dev/tests/trainer/harness.sh

a_report_has_every_part() {
    train -x 6 -v 3 -s 3 -g 8 -o run
    equal "$(llmc report run)" run/report.html
    local part
    for part in loss learning-rate gradient-norm throughput memory samples settings; do
        says run/report.html "id=\"$part\""
    done
    says run/report.html 'Finished: 6 steps<'
    says run/report.html "<dd>$(printf %.4g "$(metric run validation loss | tail -n 1)")</dd>"
    llmc report run --out - | cmp - run/report.html
    says run/run.json "$(llmc plan "${TINY[@]}" -s 3 -g 8 --device cpu --json)"
    train -x 1 --head full -o full
    says <(llmc report full -o -) '<p>The head holds all the logits. It works in '
}

a_resume_keeps_each_sample_once() {
    train -x 6 -s 2 -g 8 -n 3 -o whole
    cp -r whole run
    rm -r run/*_00000006
    train -x 6 -s 2 -g 8 -n 3 -o run -y 1
    cmp whole/samples.jsonl run/samples.jsonl
    equal "$(wc -l <run/samples.jsonl)" 3
}

a_run_in_progress_is_read_up_to_its_last_whole_line() {
    train -x 6 -o run
    sed -i 5,6d run/main.log run/metrics.jsonl
    printf '{"step": 5, "event": "tra' >>run/metrics.jsonl
    llmc report run
    says run/report.html 'Step 4 of 6'
    lacks run/report.html Unreadable
    truncate -s 0 run/main.log run/metrics.jsonl
    says <(llmc report run -o -) 'Step 0 of 6'
}

llm_c_logs_are_read_and_repeated_steps_replaced() {
    printf '%s\n' 's:0 tel:11.0000' 's:0 trl:11.0 lr:0.000100 norm:9.00' 's:1 trl:nan lr:0.1 norm:-nan' \
        's:2 trl:777.0' 's:3 tel:777.0' 's:1 trl:4.2500' 's:2 eval:0.2500' 's:1e99 trl:1' \
        "$(head -c 200000 /dev/zero | tr '\0' s)" 'hello' >main.log
    equal "$(llmc report main.log)" ./report.html
    says report.html '>2 steps. Unreadable log lines: 3<'
    says report.html '<dd>4.25</dd>'
    says report.html 'id="hellaswag"'
    lacks report.html '777<'
    lacks report.html 'id="throughput"'
}

runs_are_compared_by_tokens_and_by_seconds() {
    # log RUN TOKENS SECONDS: of each of two steps, whose losses are 4 and 2
    log() {
        mkdir "$1"
        printf '{"step": %d, "event": "train", "tokens": %d, "loss": %d, "seconds": %d}\n' \
            1 "$2" 4 "$3" 2 $((2 * $2)) 2 "$3" >"$1/metrics.jsonl"
        echo '{"step": 2, "event": "validation", "loss": 3}' >>"$1/metrics.jsonl"
    }
    # The curves, in a square of 1000.
    curves() { grep "id=\"$1\"" comparison.html | grep -o ' d="[^"]*' | cut -c5- | xargs -d'\n'; }
    log slow 100 8
    log '<fast>' 200 2
    equal "$(llmc report slow '<fast>')" comparison.html
    equal "$(curves Training-by-tokens)" 'M250.0 0.0L500.0 1000.0 M500.0 0.0L1000.0 1000.0'
    equal "$(curves Training-by-seconds)" 'M500.0 0.0L1000.0 1000.0 M125.0 0.0L250.0 1000.0'
    equal "$(curves Validation-by-seconds)" 'M1000.0 1000.0 M250.0 1000.0'
    says comparison.html '&#60;fast&#62;</span></td><td>2</td><td>400</td><td>4 s</td><td>2</td><td>3<'
    lacks comparison.html by-steps

    train -x 2 -o adamw
    train -x 2 -o muon --optimizer muon
    llmc report adamw muon muon/main.log
    equal "$(grep -o '<code>[^<]*' comparison.html | xargs)" '<code>--optimizer=adamw <code>--optimizer=muon'
    equal "$(curves Training-by-steps | grep -o M | wc -l) $(curves Training-by-tokens | grep -o M | wc -l)" '3 2'
    refused 1 absent llmc report adamw absent
    echo mine >comparison.html
    refused 1 'is not a report' llmc report adamw muon
}

wrong_reports_are_refused() {
    refused 1 'is not a run folder' llmc report .
    refused 1 'absent' llmc report absent
    refused 1 'has no line of a main.log' llmc report text.txt
    train -x 1 -o run
    refused 2 'ends in .html' llmc report run --out run/main.log
    refused 1 'absent/page.html' llmc report run --out absent/page.html
}

only_a_terminal_gets_the_progress_line() {
    command -v script >/dev/null || skip 'no script(1) to make a terminal'
    local command="'$trainer' ${TINY[*]} -x 4 -v 2"
    TERM=xterm script -qec "$command" /dev/null >terminal
    grep -aqE '\[#{10}\.{10}\] 2/4 \| [0-9]+ s left \| loss ' terminal
    # Whatever follows a progress line starts by erasing it.
    equal "$(grep -c -aoP '\| loss [\d.]+\e\[K(?!\r)' terminal || true)" 0
    TERM=xterm script -qec "$command | cat" /dev/null >piped
    says piped 'step    4/4'
    lacks piped $'\e'
}

a_long_validation_shows_its_progress() {
    command -v script >/dev/null || skip 'no script(1) to make a terminal'
    zero_shard held.bin 800001
    TERM=xterm script -qec "'$trainer' ${TINY[*]} -x 0 -j held.bin -v 1 -m -1" /dev/null >terminal
    grep -aqE '\] [0-9]+/50000 scored' terminal
    says terminal $'\r\e[Kval loss'
}

a_profile_accounts_for_the_step_and_changes_nothing() {
    train -x 3 -d 64 -v 1 -o plain
    train -x 3 -d 64 -v 1 -o run --profile --peak-tflops 1e-6
    same_checkpoint plain run 3
    says out 'profile: the mean of 2 steps'
    # column NAME N: calls, ms, share, floor, gap
    column() { grep "^$1" out | cut -c 43- | awk -v n="$2" '{ print $n }'; }
    # Two micro-batches of 32 tokens, and none of validation's, at a million FLOPs a second.
    equal "$(column head 1)" 2
    equal "$(column head 4)" 1579.008 # 64 * 6 * 16 * 257
    equal "$(column 'linear 16->32 backward' 4)" 262.144 # 64 * 4 * 16 * 32, for qkv and for up
    holds "$(column 'between operations' 1) >= 0"
    sed -n '/^operation/,/^between/p' out | sed '1d;$d' | cut -c 43- | awk '{ print $5 }' | sort -crgs
}

run_tests a_report_has_every_part a_resume_keeps_each_sample_once \
    a_run_in_progress_is_read_up_to_its_last_whole_line \
    llm_c_logs_are_read_and_repeated_steps_replaced runs_are_compared_by_tokens_and_by_seconds \
    wrong_reports_are_refused \
    only_a_terminal_gets_the_progress_line a_long_validation_shows_its_progress \
    a_profile_accounts_for_the_step_and_changes_nothing
