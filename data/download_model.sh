#!/usr/bin/env bash
# Downloads a model from the Hugging Face hub into the local hub cache, where `--model NAME` and
# transformers find it. Run it again to continue a download that was cut off. A PEFT adapter comes
# without its base, which needs a download of its own.
#
#   HF_HUB_CACHE   the cache; by default $HF_HOME/hub or ~/.cache/huggingface/hub
# shellcheck source=data/hub.sh
source "$(dirname "$(realpath "$0")")/hub.sh" || exit 1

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
cache=${HF_HUB_CACHE:-${HUGGINGFACE_HUB_CACHE:-$hf_home/hub}}
repository=${cache/#\~\//${HOME-}/}/models--${name/\//--}

# values KEY PATTERN: those of the JSON on standard input that match
values() { { grep -oE "\"$1\": *\"?$2[\",} ]" || true; } | sed -E 's/^[^:]*: *"?//; s/.$//'; }
# files PATTERN: those of the model. No pattern lets a control code or a path of the hub's choice through.
files() { values rfilename "$1" <<<"$description"; }
# property FILE KEY PATTERN, from {"rfilename": FILE, "blobId": ..., "size": ..., "lfs": {"sha256": ...}}
property() {
    { grep -oE "\{[^{}]*\"rfilename\": *\"$1\"[^{}]*(\{[^{}]*)?\}" <<<"$description" || true; } |
        values "$2" "$3" | sed -n 1p
}

lock "$repository"
transfer "$hub/api/models/$name/revision/main?blobs=true" "$scratch.json"
description=$(tr -d '\r\n' <"$scratch.json")
commit=$(values sha '[0-9a-f]{40}' <<<"$description" | sed -n 1p)
[[ $commit ]] || fail "$hub did not answer with a description of $name"

weights=$(files 'model\.safetensors')
[[ $weights ]] || weights=$(files 'model[A-Za-z0-9_.-]*\.safetensors(\.index\.json)?')
adapter=$(files 'adapter_(config\.json|model\.safetensors)')
[[ $weights || $adapter == *.safetensors* ]] || fail "$name has no model.safetensors, and llmc reads no other weights"
json='config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab'
small=$(files "(($json|chat_template)\.json|merges\.txt|tokenizer\.model|chat_template\.jinja)")
templates=$(files "additional_chat_templates/$word\\.jinja")

snapshot=$repository/snapshots/$commit
mkdir -p "$snapshot${templates:+/additional_chat_templates}" "$repository/refs"
for file in $small $templates $weights $adapter; do
    size=$(property "$file" size '[0-9]+')
    hash=$(property "$file" sha256 '[0-9a-f]{64}')
    hash=${hash:-$(property "$file" blobId '[0-9a-f]{40}')}
    if ! matches "$snapshot/$file" "$size" "$hash"; then
        fetch "$hub/$name/resolve/$commit/$file" "$snapshot/$file" "$size" "$hash"
    fi
done
rm -f "$repository"/snapshots/*/{,*/}.*.part # of commits that are no longer the newest

# The name resolves only from here on.
printf '%s' "$commit" >"$repository/refs/.main.part"
mv "$repository/refs/.main.part" "$repository/refs/main"
echo "$snapshot"
