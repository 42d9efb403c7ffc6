"""Writes a small tokenizer of each family, and the tokenizers library's ids with it."""

import json
import random

from kinds import FAMILIES, FIXTURES, SAMPLE, build, tangled_text


def main() -> None:
    rng = random.Random(1)
    training = [*SAMPLE.splitlines(keepends=True) * 2, *(tangled_text(rng, 20) for _ in range(40))]
    texts = [SAMPLE, *(tangled_text(rng, 12) for _ in range(24)), "the" * 150 + " " * 300 + "end"]
    (FIXTURES / "cases.jsonl").write_text(
        "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts),
        encoding="utf-8",
    )
    for family in FAMILIES:
        tokenizer = build(family, training, 480)
        tokenizer.save(str(FIXTURES / f"{family}.json"), pretty=False)
        encodings = tokenizer.encode_batch(texts, add_special_tokens=False)
        lines = (" ".join(map(str, encoding.ids)) + "\n" for encoding in encodings)
        (FIXTURES / f"{family}.ids").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
