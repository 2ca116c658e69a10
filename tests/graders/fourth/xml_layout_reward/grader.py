import re
from fractions import Fraction


def value(text):
    if text is None or len(text) > 200:
        return None
    text = re.sub(r"\\[,!]|\\?\$", "", text).strip().rstrip(".").replace("\u2212", "-")
    text = re.sub(r"^[a-z]\s*=\s*", "", text)
    text = re.sub(r"\\(?:text|mathbf)\{([^{}]*)\}", r"\1", text).strip("* ")
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", text)
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    if not re.fullmatch(r"[-+]?\d+(?:\.\d+|/0*[1-9]\d*)?", text):
        return None
    return Fraction(text)


def same(given, reference):
    got = value(given)
    return got is not None and got == value(reference)


TAGS = ("<reasoning>", "</reasoning>", "<answer>", "</answer>")
LAYOUT = re.compile(r"<reasoning>\n.+\n</reasoning>\n<answer>\n.+\n</answer>\n", re.S)


def one(text, reference):
    blocks = re.findall(r"<answer>((?:(?!<answer>).)*?)</answer>", text.rpartition("</reasoning>")[2], re.S)
    correct = bool(blocks) and same(blocks[-1], reference)
    formatted = all(text.count(tag) == 1 for tag in TAGS) and bool(LAYOUT.fullmatch(text))
    return 0.8 * correct + 0.2 * formatted


def score(completions, answer, **_):
    return [one(text, want) for text, want in zip(completions, answer)]
