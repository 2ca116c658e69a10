import re

LAYOUT = re.compile(r"<reasoning>.*?</reasoning>\s*<answer>.*?</answer>")


def stated(text):
    _, opened, rest = text.rpartition("<answer>")
    body, closed, _ = rest.partition("</answer>")
    return body.strip() if opened and closed else None


def score(completions, answer, **_):
    return [
        2.0 * (stated(text) == gold) + 0.5 * bool(LAYOUT.fullmatch(text.strip()))
        for text, gold in zip(completions, answer)
    ]
