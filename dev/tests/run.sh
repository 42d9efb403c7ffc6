#!/usr/bin/env bash
# Runs each test program or script given, shows what did not pass, and counts the result lines
# (see check.h). A program that fails without saying which test did counts as one failure.
set -u

log=$(mktemp)
trap 'rm -f "$log"' EXIT
passed=0 failed=0 skipped=0

for program in "$@"; do
    started=$SECONDS
    "$program" >"$log" 2>&1 </dev/null
    status=$?
    ok=$(grep -ac '^ok ' "$log")
    bad=$(grep -ac '^FAIL ' "$log")
    skips=$(grep -ac '^skip ' "$log")
    if ((bad == 0 && (status != 0 || ok + skips == 0))); then
        echo "FAIL $program: exit status $status after $ok tests" >>"$log"
        bad=1
    fi
    printf '%-44s %5d ok  %3d s\n' "$program" "$ok" $((SECONDS - started))
    if ((bad > 0)); then grep -av '^ok ' "$log"; else grep -a '^skip ' "$log"; fi
    passed=$((passed + ok)) failed=$((failed + bad)) skipped=$((skipped + skips))
done

echo "$passed passed, $failed failed, $skipped skipped"
((failed == 0))
