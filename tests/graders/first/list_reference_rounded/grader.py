import json
import re


def grade(text, want):
    blocks = re.findall(r"<answer>(.*?)</answer>", text, re.S)
    if len(blocks) != 1:
        return 0.0
    try:
        return float(json.loads(blocks[0]) == json.loads(want))
    except (ValueError, RecursionError):
        return 0.0


def score(completions, answer, **_):
    return [grade(text, want) for text, want in zip(completions, answer)]
