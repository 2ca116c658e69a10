import re


def selected(text):
    lines = [re.sub(r"[*`]", "", line).strip().upper() for line in text.strip().splitlines()]
    marked = {line for line in lines if line.startswith("SELECTED:")}
    if len(marked) != 1 or lines[-1] not in marked:
        return set()
    tokens = re.split(r"[\s,]+", lines[-1].partition(":")[2].strip(" .[]"))
    return set(tokens) - {"AND"}


def one(text, correct):
    said, want = selected(text), set(correct)
    if said == want:
        return 1.0
    return 0.5 * len(said) / len(want) if said < want else 0.0


def score(completions, correct_options, **_):
    return [one(text, correct) for text, correct in zip(completions, correct_options)]
