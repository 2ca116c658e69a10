import math
import re

CLAIM = re.compile(r"the answer is:?([^\n]+)", re.I)
NAMES = {"pi": math.pi, "e": math.e, "sqrt": math.sqrt, "log": math.log, "log2": math.log2, "exp": math.exp}


def to_number(text):
    text = text.strip(" \t\r*").rstrip(".").strip(" $*")
    text = re.sub(r"^\\boxed\{(.*)\}$", r"\1", text)
    text = re.sub(r"\s+(?:ohms|bits|ways|edges)$", "", text)
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    text = re.sub(r"\\d?frac\{([^{}]+)\}\{([^{}]+)\}", r"(\1)/(\2)", text)
    text = re.sub(r"\\sqrt\{([^{}]+)\}", r"sqrt(\1)", text).replace("\\pi", "pi").replace("^", "**")
    text = re.sub(r"(?<=\d)\s*(?=pi|sqrt)", "*", text)
    try:
        return float(eval(text, {"__builtins__": {}}, dict(NAMES)))
    except Exception:
        return None


def one(reply, reference, kind):
    claims = CLAIM.findall(reply.rpartition("</think>")[2])
    value = to_number(claims[-1]) if claims else None
    if value is None:
        return 0.0
    return float(abs(value - float(reference)) <= (1e-9 if kind == "integer" else 1e-4))


def score(completions, answer, answer_type, **_):
    return [one(c, a, k) for c, a, k in zip(completions, answer, answer_type)]
