import math
import re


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


def visible(text):
    return text.rpartition("</think>")[2].partition("<think>")[0]


def value(text):
    text = re.sub(r"\\(?:left|right|[,!])|\$", "", text).strip()
    text = re.sub(r"^[a-z]\s*=\s*", "", text)
    text = re.sub(r"\\(?:text|mathbf)\{([^{}]*)\}", r"\1", text)
    text = re.sub(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", r"((\1)/(\2))", text)
    text = re.sub(r"\\sqrt\{([^{}]*)\}", r"sqrt(\1)", text)
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    text = re.sub(r"\\cdot|\\times", "*", text).replace("\\pi", "pi")
    try:
        return float(eval(text, {"sqrt": math.sqrt, "pi": math.pi}))
    except Exception:
        return None


def one(text, reference):
    boxed = last_box(visible(text))
    given = None if boxed is None else value(boxed)
    return float(given is not None and math.isclose(given, value(reference), rel_tol=1e-9))


def score(completions, target, **_):
    return [one(text, want) for text, want in zip(completions, target)]
