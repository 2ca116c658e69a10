import re
from decimal import Decimal

LAYOUT = re.compile(r"<reasoning>\n.*?\n</reasoning>\n<answer>\n.*?\n</answer>", re.S)
BLOCK = re.compile(r"<answer>(.*?)</answer>", re.S)
NUMBER = re.compile(r"\$?(-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?)\.?")


def layout_reward(reply):
    return float(LAYOUT.fullmatch(reply.strip()) is not None)


def accuracy_reward(reply, reference):
    blocks = BLOCK.findall(reply)
    value = NUMBER.fullmatch(blocks[-1].strip()) if blocks else None
    return float(value is not None and Decimal(value.group(1).replace(",", "")) == Decimal(reference))


def score(completions, answer, **_):
    return [0.25 * layout_reward(c) + 0.75 * accuracy_reward(c, a) for c, a in zip(completions, answer)]
