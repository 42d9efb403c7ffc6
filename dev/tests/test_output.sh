#!/usr/bin/env bash
# What the commands print, and what happens when they cannot.
# shellcheck source=dev/tests/trainer/harness.sh
source dev/tests/trainer/harness.sh

# ESC, BEL, CR, DEL, and CSI both as a character and as a lone byte
CODES=$'\e[2J\a\r\x7f\xc2\x9b\x9b'
SHOWN='\x1b[2J\x07\x0d\x7f\xc2\x9b\x9b'

# has_no_codes FILE
has_no_codes() { ! grep -aq $'[\x01-\x08\x0b-\x1f\x7f]\\|\xc2[\x80-\x9f]' "$1" || { cat -v "$1" && false; }; }

# escapes COMMAND...: whether or not it succeeds
escapes() {
    "$@" >said 2>&1 || true
    has_no_codes said
    says said "é$SHOWN"
}

names_are_escaped() {
    local name=é$CODES
    cp text.txt "$name.txt"
    escapes "$trainer" "${TINY[@]}" -i "$name.txt" -x 1 -o "$name"
    escapes "$trainer" "${TINY[@]}" -i "$name.txt" -x 2 -y 1 -o "$name"
    escapes llmc report "$name"
    escapes llmc convert "$name" "$name.export"
    escapes llmc tokenize --out "$name.shards/$name" text.txt
    escapes llmc eval -e "$name" -i "$name.absent"
    escapes llmc train "--$name"
    escapes llmc "$name"
    llmc report --out - "$name" >page
    has_no_codes page
}

text_from_files_is_escaped() {
    sed -i 's/"llama"/"\\u001b[2J"/' llama.json
    refused 1 '\x1b[2J' llmc plan -e llama.json
}

# An untrained model of bytes draws every code.
samples_hold_no_codes() {
    train -x 8 -l 0 -s 1 -g 64 -o run
    has_no_codes out
    llmc generate -e run --max-tokens 60 >exact
    refused 1 '' has_no_codes exact # a pipe or a file gets the model's own text
}

# on_terminal ARGUMENT...: what llmc shows there, less the CR that a terminal puts before each LF
on_terminal() {
    SHELL=$BASH script -qec "$(printf '%q ' "$root/bin/llmc" "$@")" /dev/null | sed 's/\r$//' >shown
}

a_terminal_gets_text_without_codes() {
    command -v script >/dev/null || skip 'no script(1) to make a terminal'
    printf 'caf\xc3\xa9\e\a\r\xc2\x9b\tau lait' >coded.txt
    llmc tokenize --out coded coded.txt
    on_terminal tokenize --decode coded_000000.bin
    says shown $'café\tau lait'
    train -x 1 -l 0 -o run
    on_terminal generate -e run --max-tokens 40 --prompt "$(cat coded.txt)"
    says shown $'café\tau lait'
    has_no_codes shown
}

a_closed_output_harms_nothing() {
    local flags=("${TINY[@]}" -x 4 -s 2 -g 16) run
    train "${flags[@]}" -o whole
    mkfifo gone
    { while [[ ! -e go ]]; do sleep 0.01; done && "$trainer" "${flags[@]}" -o pipe; } >gone &
    true <gone
    touch go
    wait $!
    "$trainer" "${flags[@]}" -o closed <&- >&- 2>&-
    "$trainer" "${flags[@]}" -o full >/dev/full
    for run in pipe closed full; do
        same_run whole $run 4
        cmp {whole,$run}/samples.jsonl
        [[ ! -s $run/.lock ]]
    done
    llmc convert whole export <&- >&- 2>&-
    cmp {whole/latest,export}/model.safetensors
    refused 1 'standard output could not be written' closed_eval
}
closed_eval() { llmc eval -e whole -i text.txt >&-; }

peak_memory_is_not_the_launchers() {
    peak() { sed -n 's/^peak host memory: \(.*\) MiB/\1/p' out; }
    train -x 1
    local alone ballast
    alone=$(peak)
    (
        printf -v ballast '%*s' $(((${alone%.*} + 64) << 20)) ''
        export -n ballast
        exec "$trainer" "${TINY[@]}" -x 1 >out
    )
    holds "$(peak) > 1 && $(peak) < $alone + 32"
}

run_tests names_are_escaped text_from_files_is_escaped samples_hold_no_codes \
    a_terminal_gets_text_without_codes a_closed_output_harms_nothing peak_memory_is_not_the_launchers
