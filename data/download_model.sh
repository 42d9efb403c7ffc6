#!/usr/bin/env bash
# Downloads a model from the Hugging Face hub into the local hub cache, where `--model NAME` and
# transformers find it. Run it again to continue a download that was cut off.
#
#   HF_TOKEN       an access token, for gated models such as Llama
#   HF_ENDPOINT    a mirror of https://huggingface.co
#   HF_HUB_CACHE   the cache; by default $HF_HOME/hub or ~/.cache/huggingface/hub
set -euo pipefail

usage="usage: $0 NAME    (such as openai-community/gpt2)"
word='[A-Za-z0-9_][A-Za-z0-9_.-]*'
if [[ ${1-} == --help || ${1-} == -h ]]; then
    echo "$usage"
    exit 0
elif (($# != 1)) || [[ ! $1 =~ ^($word/)?$word$ ]]; then
    echo "$usage" >&2
    exit 2
fi

name=$1
hub=${HF_ENDPOINT:-https://huggingface.co}
home=${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}
cache=${HF_HUB_CACHE:-${HUGGINGFACE_HUB_CACHE:-$home/hub}}
repository=${cache/#\~\//$HOME/}/models--${name/\//--}

fail() {
    echo "$name: $*" >&2
    exit 1
}

# The token goes through a pipe, since other users can read a command line.
get() {
    printf '%s' "${HF_TOKEN:+header = \"Authorization: Bearer $HF_TOKEN\"}" |
        curl --config - --fail --location --retry 3 --show-error "${@:2}" "${hub%/}/$1"
}

# The values of one key in the hub's description of the model.
values() { { grep -oE "\"$1\": *\"$2\"" <<<"$description" || true; } | cut -d '"' -f 4; }

command -v curl >/dev/null || fail "curl is needed and was not found"
gated="a private or gated model needs HF_TOKEN, and its terms accepted on the hub"
description=$(get "api/models/$name/revision/main" --silent) ||
    fail "cannot be looked up; check the name and the network; $gated"
commit=$(values sha '[0-9a-f]{40}' | sed -n 1p)
[[ $commit ]] || fail "$hub did not answer with a model's description"

weights=$(values rfilename 'model\.safetensors')
[[ $weights ]] || weights=$(values rfilename 'model[A-Za-z0-9_.-]*\.safetensors(\.index\.json)?')
[[ $weights ]] || fail "has no model.safetensors, and llmc reads no other weights"
json='config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab'
small=$(values rfilename "(($json|chat_template)\.json|merges\.txt|tokenizer\.model|chat_template\.jinja)")

snapshot=$repository/snapshots/$commit
mkdir -p "$snapshot" "$repository/refs"
progress=--silent
[[ -t 2 ]] && progress=--progress-bar
for file in $small $weights; do
    [[ -f $snapshot/$file ]] && continue
    echo "downloading $file" >&2
    part=$snapshot/$file.part
    status=0
    get "$name/resolve/$commit/$file" "$progress" --continue-at - --output "$part" || status=$?
    if ((status == 33)); then # the server cannot continue a file
        status=0
        get "$name/resolve/$commit/$file" "$progress" --output "$part" || status=$?
    fi
    ((status != 22)) || fail "$file was refused; $gated"
    ((status == 0)) || fail "$file did not arrive whole; run this again to continue"
    mv "$part" "$snapshot/$file"
done

# The name resolves only from here on.
printf '%s' "$commit" >"$repository/refs/main.part"
mv "$repository/refs/main.part" "$repository/refs/main"
echo "$snapshot"
