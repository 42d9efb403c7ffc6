# shellcheck shell=bash
# Runs stages, each with a log of its own, and counts their results.

STAGE_SECONDS=900
results=$(mktemp -d)
trap 'rm -rf "$results"' EXIT

# count LOG: "PASSED FAILED SKIPPED", from the last summary of dev/tests/run.sh or pytest, or else
# from the lines of dev/tests/check.h.
count() {
    awk '
        /^ok / { lines["passed"]++ }
        /^FAIL / { lines["failed"]++ }
        /^skip / { lines["skipped"]++ }
        /^(=+ )?[0-9]+ (passed|failed|skipped|errors?)(,| in )/ { summary = $0 }
        END {
            for (i = split(summary, words, /,? /); i > 1; i--) {
                counts[words[i] ~ /^error/ ? "failed" : words[i]] += words[i - 1]
            }
            if (!summary) for (kind in lines) counts[kind] = lines[kind]
            print counts["passed"] + 0, counts["failed"] + 0, counts["skipped"] + 0
        }' "$1"
}

# stage COUNTS_TESTS NAME COMMAND...
stage() {
    local log=$results/$2.log started=$SECONDS status passed=0 failed=0 skipped=0
    "${@:3}" >"$log" 2>&1 </dev/null
    status=$?
    if $1; then read -r passed failed skipped < <(count "$log"); fi
    if ((failed == 0)) && { ((status != 0)) || { $1 && ((passed == 0)); }; }; then
        echo "FAIL $2: exit status $status after $passed tests" >>"$log"
        failed=1
    fi
    echo "$passed $failed $skipped $((SECONDS - started))" >"$results/$2"
    # One write, so that the lanes' logs do not mix.
    printf '\n---- %s, %d s\n%s\n' "$2" $((SECONDS - started)) "$(tail -n $((failed ? 400 : 80)) "$log")"
}

# Both take NAME COMMAND... A step only has to succeed; a suite must also pass at least one test.
step() { stage false "$@"; }
suite() { stage true "$1" timeout -k 10 "$STAGE_SECONDS" "${@:2}"; }

has_failed() { [[ $(cut -d' ' -f2 "$results/$1") != 0 ]]; }

# list_skips NAME: pytest's are added up by their reason.
list_skips() {
    awk -v stage="$1" '
        sub(/^skip /, "") { print stage ": " $0 }
        /^SKIPPED / { tests = substr($2, 2); sub(/^[^ ]* [^ ]* [^ ]* /, ""); reasons[$0] += tests }
        END { for (why in reasons) print stage ": " reasons[why] " tests: " why }' "$results/$1.log"
}

# summarize NAME...: a stage that left no result has failed.
summarize() {
    local name passed failed skipped seconds all_passed=0 all_failed=0
    printf '\n---- skipped\n'
    for name in "$@"; do [[ ! -e $results/$name ]] || list_skips "$name"; done
    printf '\n%-16s %7s %7s %8s %8s\n' stage passed failed skipped seconds
    for name in "$@"; do
        passed=0 failed=1 skipped=0 seconds=0
        [[ ! -e $results/$name ]] || read -r passed failed skipped seconds <"$results/$name"
        printf '%-16s %7d %7d %8d %8d\n' "$name" "$passed" "$failed" "$skipped" "$seconds"
        all_passed=$((all_passed + passed)) all_failed=$((all_failed + failed))
    done
    printf '%-41s %8d\n' 'whole run' $SECONDS
    echo "$all_passed passed, $all_failed failed"
    ((all_failed == 0))
}
