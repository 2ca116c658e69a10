import re
from decimal import Decimal

LAYOUT = re.compile(r"<think>.*?</think>\s*<answer>.*?</answer>", re.DOTALL)


def correct(text, answer):
    blocks = re.findall(r"<answer>([^<]*)</answer>", text)
    given = blocks[-1].strip().removeprefix("$").replace(",", "") if blocks else ""
    return re.fullmatch(r"-?[0-9]+(?:\.[0-9]+)?", given) is not None and Decimal(given) == Decimal(answer)


def score(completions, answer, **_):
    return [0.25 * bool(LAYOUT.fullmatch(c.strip())) + 0.75 * correct(c, a) for c, a in zip(completions, answer)]
