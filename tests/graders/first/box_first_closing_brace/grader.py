import re


def boxed(text):
    found = re.findall(r"\\boxed\{([^}]*)\}", text)
    return "".join(found[-1].split()).replace("\\dfrac", "\\frac").replace("\\tfrac", "\\frac") if found else None


def score(completions, solution, **_):
    return [float(boxed(c) is not None and boxed(c) == boxed(s)) for c, s in zip(completions, solution)]
