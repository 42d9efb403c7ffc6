#!/usr/bin/env bash
# One pass of fine-tuning Llama 3.2 1B on chats or on prompts and completions, on 1, 2, 4 or 8 GPUs.
# Add -e for another model. Run it again to resume. See launch.sh for the variables.
#
#   data/download_model.sh meta-llama/Llama-3.2-1B-Instruct
#   scripts/finetune_llama.sh DATA.jsonl [TRAINING FLAGS]
# shellcheck source=scripts/launch.sh
source "$(dirname "$0")/launch.sh"

if [[ $# == 0 || $1 == -* ]]; then
    echo "usage: $0 DATA.jsonl [TRAINING FLAGS]" >&2
    exit 2
fi
launch -e meta-llama/Llama-3.2-1B-Instruct -i "$1" \
    -b 4 -t 2048 -d 65536 -l 2e-5 -u 10 -q 0.1 -z 1 \
    -v 50 -m -1 -s 0 -o runs/finetune -n 200 -nk 2 -y 1 "${@:2}"
