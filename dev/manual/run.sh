#!/usr/bin/env bash
# Runs the manual's ```sh blocks: each page's in one shell, in a folder with the files of inputs.sh,
# and with stand_in.sh in place of the programs that would take long. A block that opens with
# "```sh skip: WHY" is not run, but llmc still parses the flags that it is given there.
#   dev/manual/run.sh [PAGE...]
set -u -o pipefail

export ROOT=$PWD SCRATCH
SCRATCH=$(mktemp -d)
trap 'rm -rf "$SCRATCH"' EXIT
export HF_HUB_CACHE=$SCRATCH/hub REAL_PATH=$PATH LC_ALL=C

# script_of PAGE: its blocks as a script that stops at the first failure.
script_of() {
    awk '
        /^ *```/ {
            kind = fenced ? "" : /```(sh|bash) +skip: *[a-z]/ ? "skip" : /```(sh|bash)/ ? "run" : ""
            fenced = !fenced
            if (kind == "skip") {
                sub(/.*skip: */, "")
                print "echo \"skip " FILENAME ":" FNR ": " $0 "\""
            }
            next
        }
        kind == "run" { print }
        kind == "skip" {
            if (sub(/\\$/, "")) { command = command $0; next }
            command = command $0
            if (match(command, /(bin\/llmc [a-z]+|\.\/train_gpt2(cu)?)( [^#|&;<>$]*)?/)) {
                print substr(command, RSTART, RLENGTH) " --help >/dev/null"
            }
            command = ""
        }' "$1"
}

check_page() {
    local folder=$SCRATCH/page script=$SCRATCH/page.sh log=$SCRATCH/page.log
    script_of "$1" >"$script"
    [[ -s $script ]] || return 0
    rm -rf "$folder"
    cp -a "$SCRATCH/inputs" "$folder"
    if grep -qE -- '(-o|--out) runs/first' "$script"; then rm -r "$folder/runs/first"; fi
    if (cd "$folder" && HOME=$folder PATH=$SCRATCH/path:$PATH bash -ex -o pipefail "$script") \
        >"$log" 2>&1 </dev/null; then
        grep -a "^skip $1:" "$log"
        echo "ok $1"
    else
        tail -n 12 "$log" | sed 's/^/  /'
        echo "FAIL $1"
        return 1
    fi
}

if ! "$ROOT/dev/manual/inputs.sh" >"$SCRATCH/inputs.log" 2>&1; then
    cat "$SCRATCH/inputs.log"
    echo 'FAIL making the inputs'
    exit 1
fi
shopt -s nullglob
(($#)) || set -- ./*.md docs/*.md
failed=0
for page in "$@"; do check_page "${page#./}" || failed=1; done
exit $failed
