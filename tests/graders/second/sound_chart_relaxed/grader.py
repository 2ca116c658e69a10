import re
from fractions import Fraction


def number(text):
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text.strip().strip("*$ ").removesuffix(".").strip("*$ "))
    return Fraction(text) if re.fullmatch(r"[+-]?\d{1,30}(\.\d{1,30})?", text) else None


def grade(text, label):
    found = re.findall(r"<answer>([^<]*)</answer>", text)
    if not found:
        return 0.0
    answer = found[-1].strip()
    got, want = number(answer), Fraction(label)
    return float(got is not None and abs(got - want) <= abs(want) / 20)


def score(completions, label, **_):
    return [grade(*row) for row in zip(completions, label)]
