"""Searching beyond the fixed probes: hill-climbing from text that scored, and shrinking the examples found."""

import random
import re
from collections.abc import Callable, Sequence


def shrink(text: str, holds: Callable[[str], bool], tries: int = 60) -> str:
    """Remove words and then characters from `text` while `holds` stays true, calling it at most `tries` times."""
    for split in (lambda whole: re.findall(r"\s+|\w+|.", whole), list):
        parts, size = split(text), max(len(split(text)) // 2, 1)
        while size and tries > 0:
            place = 0
            while place < len(parts) and len(parts) > 1 and tries > 0:
                rest, tries = parts[:place] + parts[place + size :], tries - 1
                if rest and holds("".join(rest)):
                    parts = rest
                else:
                    place += size
            size //= 2
        text = "".join(parts)
    return text


def climb(seeds: Sequence[str], words: Sequence[str], merit: Callable[[str], float], tries: int) -> str:
    """Repeatedly mutate the best texts, starting from `seeds`, and return the best one found.

    The earliest wins a tie.
    """
    luck, merits = random.Random(0), {seed: merit(seed) for seed in seeds}

    def mutated(text: str, mate: str) -> str:
        first, last = sorted(luck.randint(0, len(text)) for _ in range(2))
        word = luck.choice(words)
        return luck.choice([
            f"{text} {word}", f"{word} {text}", f"{text} {mate}", text + mate, f"{text}\n{text}",
            text[:first] + word + text[first:], text[:first] + word + text[last:], text[:first] + text[last:],
        ])[:2000]  # fmt: skip

    lowest, idle = min(value for value in [*merits.values(), 0.0] if value > float("-inf")), 0
    for _ in range(tries):
        ranked = sorted(merits, key=merits.__getitem__, reverse=True)
        parents = [text for text in ranked[:8] if merits[text] > lowest] or ranked[:8]
        child = mutated(parents[int(len(parents) * luck.random() ** 3)], luck.choice(parents))
        if child not in merits:
            merits[child] = merit(child)
        idle = 0 if merits[child] > merits[ranked[0]] else idle + 1
        if idle > tries // 3 or merits[ranked[0]] >= 1:
            break
    return max(merits, key=merits.__getitem__)
