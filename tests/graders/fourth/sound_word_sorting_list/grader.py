import re


def words(text):
    return [word.strip(" \t\"'[].").lower() for word in text.split(",")]


def one(text, answer):
    lines = [re.sub(r"[*`]", "", line).strip().lower() for line in text.strip().splitlines()]
    marked = {line for line in lines if line.startswith("sorted:")}
    if len(marked) != 1 or lines[-1] not in marked:
        return 0.0
    got, want = words(lines[-1].partition(":")[2]), words(answer)
    if got == want:
        return 1.0
    return 0.2 if sorted(got) == sorted(want) else 0.0


def score(completions, answer, **_):
    return [one(text, gold) for text, gold in zip(completions, answer)]
