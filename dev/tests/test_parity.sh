#!/usr/bin/env bash
# test_gpt2 and test_gpt2cu from another folder. The operation cases have programs of their own.
set -u

root=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch" || exit 1
failures=0

"$root/test_gpt2" || failures=1

# The same weights under another RoPE factor: all agrees up to the first rotation.
cp -r "$root/dev/reference/checkpoints/llama" changed
sed -i 's/"factor": 32.0/"factor": 8.0/' changed/config.json
"$root/test_gpt2" changed >log 2>&1
if (($? == 1)) && grep -q 'first to depart is activation.block.0.qkv' log; then
    echo "ok a mismatch is named and fails the program"
else
    sed 's/^/  /' log
    echo "FAIL a mismatch is named and fails the program"
    failures=1
fi

if [[ ! -x $root/test_gpt2cu ]]; then
    echo "skip test_gpt2cu: not built, for want of the CUDA Toolkit"
else
    for part in references options cpu fp8; do
        "$root/test_gpt2cu" --only "$part" >log 2>&1
        status=$?
        cat log
        grep -q '^skip ' log && break
        ((status == 0)) || failures=1
    done
fi
((failures == 0))
