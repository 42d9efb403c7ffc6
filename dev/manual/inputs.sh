#!/usr/bin/env bash
# Makes what the manual's commands name, in $SCRATCH/inputs, and small models under the hub's names.
set -eu -o pipefail

llmc() { "$ROOT/bin/llmc" "$@"; }
link() { mkdir -p "$(dirname "$2")" && ln -s "$1" "$2"; }

mkdir "$SCRATCH/inputs"
cd "$SCRATCH/inputs"
for name in make git pip pip3 python python3 mpirun srun sbatch curl wget sudo; do
    link "$ROOT/dev/manual/stand_in.sh" "$SCRATCH/path/$name"
done
for name in bin/llmc train_gpt2 train_gpt2cu data/download_{model,dataset}.sh; do
    link "$ROOT/dev/manual/stand_in.sh" "$name"
done
cp -r "$ROOT/docs" "$ROOT/examples" .

for folder in notes books corpus my-texts; do
    mkdir $folder
    cat docs/*.md >$folder/text.txt
done
cp docs/training.md held_out.txt
for n in {1..200}; do
    echo "{\"prompt\": \"$n + 1 =\", \"completion\": \" $((n + 1))\"}"
done | tee chats.jsonl >held_out.jsonl

echo '{"model_type": "gpt2", "vocab_size": 257, "n_embd": 64, "n_layer": 1, "n_head": 1,
    "n_positions": 2048}' >"$SCRATCH/small.json"
llmc train -e "$SCRATCH/small.json" -i notes -t 16 -x 1 -v 0 -s 0 -o runs/first
llmc convert runs/first "$SCRATCH/model"
echo '{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}' >"$SCRATCH/model/chat_template.jinja"
for name in openai-community--gpt2 HuggingFaceTB--SmolLM2-135M{,-Instruct}; do
    link "$SCRATCH/model" "$HF_HUB_CACHE/models--$name/snapshots/small"
    mkdir "$HF_HUB_CACHE/models--$name/refs"
    printf small >"$HF_HUB_CACHE/models--$name/refs/main"
done
for folder in llama path/to; do link "$SCRATCH/model/tokenizer.json" $folder/tokenizer.json; done
llmc convert runs/first model_00018865.bin
for prefix in data/shard fineweb/fineweb_{train,val}; do
    llmc tokenize --tokenizer "$SCRATCH/model" --out "$prefix" notes
done
