#!/usr/bin/env bash
# Kills runs at random moments, and watches the memory of a long one. Run from the root:
#   [TRAINER=train_gpt2cu] [KILLS=200] [SEED=1] dev/tests/trainer/endurance.sh [TEST...]
# shellcheck source=dev/tests/trainer/harness.sh
source dev/tests/trainer/harness.sh

KILLS=${KILLS:-200}
STEPS=400
# Heads of 64 take a GPU's fast attention. The schedule and the outlier windows are in use.
LONG=(-x "$STEPS" -n 5 -nk 2 -v 7 -m 1 -u 20 -q 0.1 -c 0.1 -l 3e-3 -sl 1 -sg 1 -d 64)

widen_model() { sed -i 's/"hidden_size": 16/"hidden_size": 128/' llama.json; }

# Lets a run take some steps, or now and then none, and kills it up to 10 ms later. `status` is 0
# if it finished first.
run_and_kill() {
    local steps=$((RANDOM % 8 ? RANDOM % (2 * STEPS / KILLS + 25) : 0)) line
    "$trainer" "${TINY[@]}" "${LONG[@]}" -y 1 -o run >lines 2>err &
    {
        while ((steps > 0)) && read -r line; do
            [[ $line != 'step '* ]] || steps=$((steps - 1))
        done
        sleep "0.00$((RANDOM % 10))$((RANDOM % 10))"
        kill -KILL $! 2>/dev/null || true
        wait $! 2>/dev/null && status=0 || status=$?
    } <lines
    ((status == 0 || status == 137)) || { cat err && false; }
    lacks err 'is damaged:'
    grep resuming err >>resumptions || true
}

killed_runs_end_as_an_unbroken_one() {
    widen_model
    train "${LONG[@]}" -n 0 -o whole
    mkfifo lines
    RANDOM=${SEED:-1}
    local kills=0 during_writes=0 compared=1 status
    while ((kills < KILLS)); do
        run_and_kill
        if ((status == 0)); then
            same_run whole run $STEPS
            rm -r run
            compared=$((compared + 1))
        else
            kills=$((kills + 1))
            ! compgen -G 'run/*.tmp' || during_writes=$((during_writes + 1))
        fi
    done
    train "${LONG[@]}" -y 1 -o run
    same_run whole run $STEPS
    equal "$(find run -name 'DONE_*' | wc -l)" 2
    echo "measured: $kills kills, $during_writes of them during a write, in $compared runs," \
        "resumed from $(sort -u resumptions | wc -l) different steps"
    holds "$during_writes >= int($KILLS / 10)"
}

# figure LABEL LINE: the MiB on that one of the lines with the label
figure() { sed -n "s/^$1: \(.*\) MiB/\1/p" out | sed -n "$2p"; }

memory_is_flat_over_2000_steps() {
    widen_model
    train -x 2000 -n 50 -nk 1 -v 20 -m 1 -s 100 -g 8 -lg 500 -o run
    local label early late
    for label in 'peak host memory' 'device memory in use'; do
        early=$(figure "$label" 1) late=$(figure "$label" 4)
        [[ $early || $label == device* ]]
        [[ $early ]] || continue
        echo "measured: $label is $early MiB at step 500 and $late MiB at step 2000"
        holds "$late - $early <= 1"
    done
}

memory_does_not_grow_with_the_data() {
    local size shard peaks=()
    for size in 10000000 100000000; do
        for shard in {0..9}; do zero_shard "zeros$shard.bin" $size; done
        train -x 20 -v 20 -i 'zeros?.bin' -o $size
        peaks+=("$(figure 'peak host memory' 1)")
    done
    echo "measured: peak host memory is ${peaks[0]} MiB with 1e8 tokens and ${peaks[1]} MiB with 1e9"
    holds "${peaks[1]} < 1.05 * ${peaks[0]} + 1"
}

(($# > 0)) || set -- killed_runs_end_as_an_unbroken_one memory_is_flat_over_2000_steps \
    memory_does_not_grow_with_the_data
run_tests "$@"
