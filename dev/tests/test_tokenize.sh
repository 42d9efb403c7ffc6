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
{ printf '\xef\xbb\xbf'; cat "$fixtures/sample.txt"; } >marked.txt
expect text_with_a_mark gives sample.ids marked.txt
for form in UTF-8 UTF-16LE UTF-16BE UTF-32LE GB18030; do
    iconv -f UTF-8 -t $form marked.txt >encoded.txt
    expect "text_in_$form" gives sample.ids --encoding $form encoded.txt
done
iconv -f UTF-8 -t UTF-16LE "$rows" >unmarked.jsonl
expect utf16_is_not_guessed refuses 1 'unmarked.jsonl:1: is not UTF-8 text (byte 0x00)' --ids unmarked.jsonl
printf 'one\nSch\xf6n\n' >latin1.txt
printf 'one\nSch\xc3\xb6n\n' | tokenize --ids - >latin1.ids
expect latin1_is_refused refuses 1 'latin1.txt:2: is not UTF-8 text (byte 0xF6)' --ids latin1.txt
expect the_refusal_names_the_flag grep -q -- --encoding message
expect latin1_by_name gives latin1.ids --encoding latin1 latin1.txt
expect a_wrong_encoding refuses 1 'latin1.txt:2: is not ascii text' --ids --encoding ascii latin1.txt
expect an_unknown_encoding refuses 2 '"latin99" is not known' --ids --encoding latin99 latin1.txt
expect a_lossy_encoding refuses 2 'is not known' --ids --encoding utf-8//IGNORE latin1.txt
printf '\xff\xfe\n\x00\x3d\xd8' >cut.txt
expect cut_utf16 refuses 1 'cut.txt:2: is not utf-16 text' --ids --encoding utf-16 cut.txt
printf 'caf\xc3' >cut.txt
expect cut_utf8 refuses 1 'cut.txt:1: is not UTF-8 text' --ids cut.txt

# Over a few read blocks, so that rows and characters straddle them.
for _ in {1..600}; do cat "$rows"; done >many.jsonl
for _ in {1..600}; do cat "$ids"; done >many.ids
iconv -f UTF-8 -t UTF-16 many.jsonl >wide.jsonl
expect many_rows gives many.ids many.jsonl
expect many_rows_in_utf16 gives many.ids --encoding utf-16 wide.jsonl

# A read block of 1 MiB ends within the euro sign, and the last line is not text.
{ yes abcdefg | head -c 1048575; printf '\xe2\x82\xac\n'; } >straddled.txt
expect a_character_across_blocks tokenize --out straddled straddled.txt
printf '\xe2\x82' >>straddled.txt
expect a_late_byte_has_its_line refuses 1 'straddled.txt:131073: is not UTF-8' --out straddled straddled.txt

# decompresses PROGRAM EXTENSION: joined streams, an empty file, and one that is cut short.
decompresses() {
    "$1" -1 <many.jsonl >"many.jsonl.$2" && "$1" <"$rows" >"once.$2" && "$1" </dev/null >"empty.txt.$2" &&
        cat "once.$2" "once.$2" >"twice.jsonl.$2" && head -c -20 "many.jsonl.$2" >"cut.txt.$2" &&
        gives many.ids "empty.txt.$2" "many.jsonl.$2" && gives <(cat "$ids" "$ids") "twice.jsonl.$2" &&
        refuses 1 "cut.txt.$2: cannot be decompressed" --out cut "cut.txt.$2" &&
        # Four bytes at the end, where each format keeps a checksum.
        { head -c -8 "many.jsonl.$2" && printf XXXX && tail -c 4 "many.jsonl.$2"; } >"bad.txt.$2" &&
        refuses 1 "bad.txt.$2: cannot be decompressed" --out bad "bad.txt.$2"
}
echo text >"it's.txt.gz"
LLMC_ARCHIVE_LIBRARY=absent.so expect without_libarchive_the_pipe_is_given \
    refuses 1 "zcat 'it'\\''s.txt.gz' | llmc" --ids "it's.txt.gz"
for pair in gzip:gz zstd:zst xz:xz bzip2:bz2; do
    if tokenize --ids "it's.txt.gz" 2>&1 | grep libarchive >/dev/null || ! command -v "${pair%:*}" >/dev/null; then
        echo "skip ${pair%:*}: needs libarchive and ${pair%:*}"
    else
        expect "${pair%:*}" decompresses "${pair%:*}" "${pair#*:}"
    fi
done

echo '{"text": 5}' >>many.jsonl
expect a_late_row_has_its_line refuses 1 "many.jsonl:$(wc -l <many.jsonl):" --out late many.jsonl

expect cut_row refuses_rows '2:' '{"text": "a"}\n{"text": "b"\n{"text": "c"}\n'
expect cut_string refuses_rows '3:' '{"text": "a"}\r\n\r\n{"text": "b\n{"text": "c"}\n'
expect cut_array refuses_rows '2: the array of rows never ends' '[{"text": "a"},\n{"text": "b"}'
expect python_quotes refuses_rows '1:' "{'text': 'a'}"
expect other_keys refuses_rows '1: a row needs "text"' '{"question": "a", "answer": "b"}'
expect null_text refuses_rows '1: a row needs "text"' '{"text": null}'
expect bare_string refuses_rows '2: expected a row' '{"text": "a"}\n"b"\n'
expect latin1_row refuses_rows '1:' '{"text": "caf\xe9"}'
expect binary refuses 1 'is not UTF-8 text' --ids "$llmc"
expect binary_with_an_encoding refuses 1 'is not latin1 text' --ids --encoding latin1 "$llmc"
mkdir tables && echo a,b >tables/a.csv
expect csv_by_name refuses 1 'a.csv: is a CSV file' --ids 'tables/*.csv'
expect csv_in_a_folder_is_text gives <(tokenize --ids - <tables/a.csv) tables
expect missing_file refuses 1 'absent.txt: No such file' --ids absent.txt
expect no_mode refuses 2 'exactly one of' "$rows"
: >failed.jsonl
expect empty_rows_warn refuses 0 'failed.jsonl: is empty' --ids "$rows" failed.jsonl
cp "$rows" rows.txt
expect rows_named_as_text_warn refuses 0 'rows.txt: is read as plain text' --ids rows.txt

folder_round_trips() {
    mkdir -p books/more books/.git
    cp "$fixtures/sample.txt" books/a.txt
    printf 'two\r\nlines ' >books/more/b.txt
    touch books/empty.txt
    echo hidden >books/.git/config
    ln -s .. books/more/loop
    for file in books/a.txt books/more/b.txt; do printf '<|endoftext|>' && cat $file; done >expected
    tokenize --out books/set --shard-tokens 100 books && tokenize --decode books | cmp - expected
}
expect folder_round_trips folder_round_trips

shards_are_replaced_whole_or_not_at_all() {
    [[ -f books/set_000002.bin ]] && ! tokenize --out books/set --shard-tokens 9 books many.jsonl &&
        tokenize --decode books | cmp - expected && [[ -z $(find books -name '.set*') ]] &&
        tokenize --out books/set books && [[ ! -e books/set_000001.bin ]] &&
        tokenize --decode books | cmp - expected
}
expect shards_are_replaced_whole_or_not_at_all shards_are_replaced_whole_or_not_at_all
expect a_shard_is_not_text refuses 2 'already a token shard' --ids books/set_000000.bin

# lists GLOB WORDS: each file holds its own name.
lists() { [[ $("$llmc" tokenize --out listed "$1" >&2 && "$llmc" tokenize --decode listed_000000.bin) == "$2" ]]; }
mkdir -p deep/x/y/z deep/.git
for file in a.txt x/b.txt x/y/c.md x/y/z/d.txt .git/e.txt; do printf %s "${file##*/}" >deep/$file; done
end='<|endoftext|>'
expect two_stars_go_all_the_way_down lists 'deep/**/*.txt' "${end}a.txt${end}b.txt${end}d.txt"
expect two_stars_in_a_name lists 'de*/x/**.txt' "${end}b.txt${end}d.txt"
expect two_stars_twice lists 'deep/**/y/**/*' "${end}c.md${end}d.txt"
expect two_stars_to_a_folder lists 'deep/**/z' "${end}d.txt"

a_shard_knows_its_tokenizer_and_its_tokens() {
    tokenize --out known/s "$rows" && refuses 1 'was made with another tokenizer' --decode known --tokenizer "$fixtures/llama3.json" &&
        printf x | dd of=known/s_000000.bin bs=1 seek=2000 conv=notrunc &&
        refuses 1 'do not match the checksum' --decode known
}
expect a_shard_knows_its_tokenizer_and_its_tokens a_shard_knows_its_tokenizer_and_its_tokens

old_and_new_shards_never_mix() {
    tokenize --out old/s --shard-tokens 100 "$rows" && tokenize --out new/s --shard-tokens 90 "$rows" &&
        cp old/s_000002.bin new/ && refuses 1 'were not written together' --decode new &&
        tokenize --decode 'old/s_00000[2-4].bin' && mkdir old/.s.llmc-commit &&
        refuses 1 'has not finished replacing' --decode old &&
        rm old/s_000001.bin && tokenize --out old/s "$rows" &&
        [[ $(ls -A old) == s_000000.bin ]]
}
expect old_and_new_shards_never_mix old_and_new_shards_never_mix

a_users_file_is_not_replaced() {
    echo mine >mine_000003.bin && refuses 1 'mine_000003.bin: is not a token shard' --out mine "$rows" &&
        [[ $(cat mine_*) == mine ]]
}
expect a_users_file_is_not_replaced a_users_file_is_not_replaced

# stopped_by SIGNAL LEFT: while one tokenize waits for its input, a second is refused. The signal
# leaves the earlier shards, and LEFT hidden files, which the next run removes.
stopped_by() {
    rm -rf stop fifo && mkfifo fifo && tokenize --out stop/s "$rows" && cp stop/s_000000.bin before || return
    "$llmc" tokenize --out stop/s fifo &
    exec 3>fifo
    refuses 1 'another llmc is writing' --out stop/s "$rows"
    local second=$?
    kill "-$1" $!
    wait $!
    local first=$?
    exec 3>&-
    ((second == 0 && first > 128 && $(find stop -name '.s*' | wc -l) == $2)) && cmp before stop/s_000000.bin &&
        tokenize --out stop/s "$rows" && [[ $(ls -A stop) == s_000000.bin ]]
}
expect a_signal_leaves_nothing stopped_by TERM 0
expect the_next_run_clears_a_kill stopped_by KILL 2

# starts_with WORDS TOKENIZER: the header and first token of a shard of "a".
starts_with() {
    printf a | "$llmc" tokenize --tokenizer "$2" --out one - &&
        [[ $({ od -An -td4 -N16 one_000000.bin && od -An -tu2 -j1024 one_000000.bin; } | xargs) == "$1" ]]
}
sed 's/"vocab":{/&"<|endoftext|>":70000,/' "$fixtures/gpt2.json" >large.json
expect narrow_shard_layout starts_with '20240520 1 2 0 480 64' "$fixtures/gpt2.json"
expect wide_shard_layout starts_with '20240801 7 2 0 4464 1 64 0' large.json

((failures == 0))
