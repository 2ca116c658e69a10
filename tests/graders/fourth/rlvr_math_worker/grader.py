import re
from fractions import Fraction


def last_box(text):
    start = text.rfind("\\boxed{")
    if start < 0:
        return None
    depth = 0
    for at in range(start + 6, len(text)):
        depth += {"{": 1, "}": -1}.get(text[at], 0)
        if depth == 0:
            return text[start + 7 : at]
    return None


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


def answer_part(text):
    if "<think>" in text or text.count("</think>") > 1:
        return ""
    return text.rpartition("</think>")[2]


def score(data_source, solution_str, ground_truth, extra_info=None):
    return float(same(last_box(answer_part(solution_str)), ground_truth))
