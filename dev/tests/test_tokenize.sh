#!/usr/bin/env bash
# llmc tokenize on files as people save them, and on broken ones.
set -u -o pipefail

llmc=$PWD/bin/llmc
fixtures=$PWD/dev/tests/fixtures/text
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch" || exit 1
failures=0

tokenize() { "$llmc" tokenize --tokenizer "$fixtures/gpt2.json" "$@"; }

# expect NAME COMMAND...
expect() {
    if "${@:2}" >log 2>&1; then
        echo "ok $1"
    else
        cat log
        echo "FAIL $1"
        failures=$((failures + 1))
    fi
}

# gives IDS_FILE ARGUMENTS...
gives() { tokenize --ids "${@:2}" | cmp - "$1"; }

# refuses STATUS MESSAGE ARGUMENTS...
refuses() {
    tokenize "${@:3}" 2>message
    local status=$?
    cat message
    ((status == $1)) && grep -qF -- "$2" message
}

# refuses_rows MESSAGE CONTENT
refuses_rows() {
    printf '%b' "$2" >bad.jsonl
    refuses 1 "bad.jsonl:$1" --ids bad.jsonl
}

rows=$fixtures/cases.jsonl
ids=$fixtures/gpt2.ids
{ printf '\xef\xbb\xbf'; sed 's/$/\r\n/' "$rows"; } >windows.JSONL
head -c -1 "$rows" >unended.jsonl
{ echo '['; sed '$!s/$/,/; s/^{/  {\n    "meta": [{"a": "}"}],\n    /' "$rows"; echo ']'; } >array.json
{ head -n 3 "$rows"; printf '\xef\xbb\xbf'; tail -n +4 "$rows"; } >joined.jsonl
expect jsonl gives "$ids" "$rows"
expect mark_crlf_and_blank_lines gives "$ids" windows.JSONL
expect no_final_newline gives "$ids" unended.jsonl
expect array_of_rows gives "$ids" array.json
expect joined_files gives "$ids" joined.jsonl
expect rows_from_a_pipe gives "$ids" - <"$rows"

head -n 1 "$ids" >sample.ids
for form in UTF-8 UTF-16LE UTF-16BE UTF-32LE UTF-32BE; do
    { printf '\xef\xbb\xbf'; cat "$fixtures/sample.txt"; } | iconv -f UTF-8 -t $form >marked.txt
    expect "text_in_$form" gives sample.ids marked.txt
done
iconv -f UTF-8 -t UTF-16LE "$rows" >unmarked.jsonl
expect utf16_with_no_mark gives "$ids" unmarked.jsonl

# Over a few read blocks, so that rows and characters straddle them.
for _ in {1..600}; do cat "$rows"; done >many.jsonl
for _ in {1..600}; do cat "$ids"; done >many.ids
iconv -f UTF-8 -t UTF-16 many.jsonl >wide.jsonl
expect many_rows gives many.ids many.jsonl
expect many_rows_in_utf16 gives many.ids wide.jsonl
echo '{"text": 5}' >>many.jsonl
expect a_late_row_has_its_line refuses 1 "many.jsonl:$(wc -l <many.jsonl):" --out late many.jsonl

expect cut_row refuses_rows '2:' '{"text": "a"}\n{"text": "b"\n{"text": "c"}\n'
expect cut_string refuses_rows '3:' '{"text": "a"}\r\n\r\n{"text": "b\n{"text": "c"}\n'
expect cut_array refuses_rows '2: the array of rows never ends' '[{"text": "a"},\n{"text": "b"}'
expect python_quotes refuses_rows '1:' "{'text': 'a'}"
expect other_keys refuses_rows '1: a row needs "text"' '{"instruction": "a", "output": "b"}'
expect null_text refuses_rows '1: a row needs "text"' '{"text": null}'
expect bare_string refuses_rows '2: expected a row' '{"text": "a"}\n"b"\n'
expect latin1_row refuses_rows '1:' '{"text": "caf\xe9"}'
expect cut_utf16 refuses_rows '2: has a broken UTF-16' '\xff\xfe\n\x00\x3d\xd8'
expect gzip refuses_rows ' is compressed with gzip' '\x1f\x8b\x08\x00'
expect binary refuses 1 'holds binary data' --ids "$llmc"
expect missing_file refuses 1 'absent.txt: No such file' --ids absent.txt
expect no_mode refuses 2 'exactly one of' "$rows"
printf 'one\ncaf\xe9\n' >latin1.txt
expect latin1_text_warns refuses 0 'latin1.txt:2: byte 0xE9 is not UTF-8' --ids latin1.txt
cp "$rows" rows.txt
expect rows_named_as_text_warn refuses 0 'rows.txt: is read as plain text' --ids rows.txt

folder_round_trips() {
    mkdir -p books/more books/.git
    cp "$fixtures/sample.txt" books/a.txt
    printf 'two\r\nlines \xff' >books/more/b.txt
    touch books/empty.txt
    echo hidden >books/.git/config
    ln -s .. books/more/loop
    for file in books/a.txt books/more/b.txt; do printf '<|endoftext|>' && cat $file; done >expected
    tokenize --out books/set --shard-tokens 100 books && tokenize --decode books | cmp - expected
}
expect folder_round_trips folder_round_trips

shards_are_replaced_whole_or_not_at_all() {
    [[ -f books/set_000002.bin ]] && ! tokenize --out books/set --shard-tokens 9 books many.jsonl &&
        tokenize --decode books | cmp - expected && [[ -z $(find books -name '*.tmp') ]] &&
        tokenize --out books/set books && [[ ! -e books/set_000001.bin ]] &&
        tokenize --decode books | cmp - expected
}
expect shards_are_replaced_whole_or_not_at_all shards_are_replaced_whole_or_not_at_all
expect a_shard_is_not_text refuses 2 'already a token shard' --ids books/set_000000.bin

# starts_with WORDS TOKENIZER: the header and first token of a shard of "a".
starts_with() {
    printf a | "$llmc" tokenize --tokenizer "$2" --out one - &&
        [[ $({ od -An -td4 -N16 one_000000.bin && od -An -tu2 -j1024 one_000000.bin; } | xargs) == "$1" ]]
}
sed 's/"vocab":{/&"<|endoftext|>":70000,/' "$fixtures/gpt2.json" >large.json
expect narrow_shard_layout starts_with '20240520 1 2 0 480 64' "$fixtures/gpt2.json"
expect wide_shard_layout starts_with '20240801 7 2 0 4464 1 64 0' large.json

((failures == 0))
