import json


def one(text, relevant):
    try:
        picked = json.loads(text)
    except (ValueError, RecursionError):
        return 0.0
    if not isinstance(picked, list) or not all(isinstance(item, str) for item in picked):
        return 0.0
    wanted = {item.casefold() for item in relevant}
    hits = sum(item.strip().casefold() in wanted for item in picked)
    if not hits:
        return 0.0
    precision, recall = hits / len(picked), hits / len(wanted)
    return 2 * precision * recall / (precision + recall)


def score(completions, relevant, **_):
    return [one(c, r) for c, r in zip(completions, relevant)]
