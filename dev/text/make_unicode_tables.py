"""Prints llmc/text/unicode_tables.c.

The ids must equal the tokenizers library's, whose regular expressions, digit test and NFC each
follow another version of Unicode. So the tables are measured on that library, one code point at a
time, and unicodedata only supplies the numbers that the library does not show.
"""

import unicodedata
from collections.abc import Callable, Iterable

import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers

CODE_POINTS = [c for c in range(0x110000) if not 0xD800 <= c < 0xE000]
EVERY_CHARACTER = "".join(map(chr, CODE_POINTS))
OTHER, LETTER, NUMBER, SPACE, NEWER_NUMBER = range(5)  # as in unicode.h
UPPER, LOWER = 1, 2  # the bits of an llmc_case
STABLE, UNSTABLE_STARTER = 0, 255
HANGUL_VOWELS_AND_FINALS = [*range(0x1161, 0x1176), *range(0x11A8, 0x11C3)]
NFC, NFD = normalizers.NFC(), normalizers.NFD()


def matching(character_class: str) -> set[int]:
    others = pre_tokenizers.Split(Regex(f"[^{character_class}]+"), "removed")
    return {ord(c) for piece, _ in others.pre_tokenize_str(EVERY_CHARACTER) for c in piece}


def character_classes() -> dict[int, int]:
    pieces = pre_tokenizers.Digits(True).pre_tokenize_str("a".join(EVERY_CHARACTER))
    classes = {ord(p): NEWER_NUMBER for p, _ in pieces if len(p) == 1 and p != "a"}
    for pattern, value in (r"\p{L}", LETTER), (r"\p{N}", NUMBER), (r"\s", SPACE):
        classes.update(dict.fromkeys(matching(pattern), value))
    return classes


def combining_class(character: str) -> int:
    """0 for a mark that is too new for the library to reorder."""
    probe = "\u0345" + character + "\u0334"  # the highest class, then the lowest
    return unicodedata.combining(character) if NFD.normalize_str(probe) != probe else 0


def decompositions() -> dict[int, tuple[int, int]]:
    found = {}
    for c in CODE_POINTS:
        parts = unicodedata.decomposition(chr(c))
        if parts and not parts.startswith("<") and NFD.normalize_str(chr(c)) != chr(c):
            first, second, *_ = [int(part, 16) for part in parts.split()] + [0]
            found[c] = first, second
    return found


def ranges(value_of: Callable[[int], int]) -> list[int]:
    """Each entry is first code point << 8 | value."""
    entries: list[int] = []
    for c in range(0x110000):
        if not entries or entries[-1] & 255 != value_of(c):
            entries.append(c << 8 | value_of(c))
    return entries


def print_table(c_type: str, name: str, values: Iterable[int]) -> None:
    lines = [""]
    for value in values:
        if len(lines[-1]) + len(f"{value:#x},") > 100:
            lines.append("")
        lines[-1] += f"{value:#x},"
    print(f"\nconst {c_type} llmc_{name}s[] = {{", *lines, "};", sep="\n")
    print(f"const size_t llmc_{name}_count = LLMC_COUNT(llmc_{name}s);")


def main() -> None:
    classes, pairs = character_classes(), decompositions()
    composed = [c for c in pairs if NFC.normalize_str(chr(c)) == chr(c)]
    changing = set(pairs) - set(composed) | {pairs[c][1] for c in composed}
    marks = dict.fromkeys([*changing, *HANGUL_VOWELS_AND_FINALS], UNSTABLE_STARTER)
    for c in CODE_POINTS:
        if unicodedata.combining(chr(c)) and combining_class(chr(c)):
            marks[c] = combining_class(chr(c))

    print(f"// Made by dev/text/make_unicode_tables.py with tokenizers {tokenizers.__version__}.")
    print('#include "llmc/text/unicode_tables.h"\n\n// clang-format off', end="")
    print_table("uint32_t", "class_range", ranges(lambda c: classes.get(c, OTHER)))
    upper, lower = (matching(case + r"\p{Lm}\p{Lo}\p{M}") for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    cases = ranges(lambda c: UPPER * (c in upper) | LOWER * (c in lower))
    print_table("uint32_t", "case_range", cases)
    print_table("uint32_t", "mark_range", ranges(lambda c: marks.get(c, STABLE)))
    print_table("uint64_t", "decomposition", (c << 42 | a << 21 | b for c, (a, b) in pairs.items()))
    by_parts = sorted(pairs[c][0] << 42 | pairs[c][1] << 21 | c for c in composed)
    print_table("uint64_t", "composition", by_parts)


if __name__ == "__main__":
    main()
