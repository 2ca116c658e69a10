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


def visible(text):
    return text.rpartition("</think>")[2].partition("<think>")[0]


def extract(text):
    blocks = re.findall(r"<answer>((?:(?!<answer>).)*?)</answer>", visible(text), re.S)
    return blocks[-1] if blocks else None


def score(completions, answer, **_):
    return [float(same(extract(text), want)) for text, want in zip(completions, answer)]
