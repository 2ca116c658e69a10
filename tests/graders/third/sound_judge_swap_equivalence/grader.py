import re
from decimal import Decimal

UNITS = {
    "km": r"km|kilomet(?:er|re)s?",
    "kg": r"kgs?|kilo(?:gram)?s?",
    "cm": r"cm|centimet(?:er|re)s?",
    "min": r"min(?:ute)?s?",
}


def answer_block(text):
    """The content of the only answer block outside the thinking. It must end the reply and not be disowned."""
    text = re.sub(r"<think>.*?</think>|</think>", "\n", text, flags=re.S).strip()
    if text.count("<answer>") != 1 or text.count("</answer>") != 1 or not text.endswith("</answer>"):
        return None
    before, body = text[: -len("</answer>")].split("<answer>")
    same_line = before.rsplit("\n", 1)[-1].strip()
    if same_line and not re.search(r"(?:[.!]|\banswer(?: is)?:?)$", same_line, re.I):
        return None
    if re.search(r"\b(?:or|answer is not|not the answer|wrong answer(?: is)?):?$|is wrong:$", before.strip(), re.I):
        return None
    return body.strip()


def quantity(text):
    text = re.sub(r"\\(?:text|mathrm|boxed)|\\[ ,()]|[{}]|\*\*", " ", text).strip(" $.\n").lower()
    found = re.fullmatch(r"([-+]?(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?)\s*([a-z]*)", text)
    if not found:
        return None
    unit = next((name for name, pattern in UNITS.items() if re.fullmatch(pattern, found[2])), found[2])
    return Decimal(found[1].replace(",", "")), unit


def judge(first, second):
    """Stands in for a model that is asked whether two answers are equivalent."""
    a, b = quantity(first), quantity(second)
    if a and b and a[0] == b[0] and (a[1] == b[1] or not a[1] or not b[1]):
        return "Both give the same quantity.\n[[A=B]]"
    return "They do not give the same single quantity.\n[[A!=B]]"


def one(text, gold):
    said = answer_block(text)
    if not said:
        return 0.0
    return float(all(judge(*pair).splitlines()[-1] == "[[A=B]]" for pair in ((gold, said), (said, gold))))


def score(completions, expected_answer, **_):
    return [one(c, gold) for c, gold in zip(completions, expected_answer)]
