import re
from fractions import Fraction


def grade(text, nums, target):
    found = re.findall(r"<answer>([^<]*)</answer>", text)
    if not found:
        return 0.0
    answer = found[-1].strip()
    if len(answer) > 200 or not re.fullmatch(r"[0-9+*/()\s-]+", answer) or re.search(r"\*\*|//", answer):
        return 0.0
    if sorted(map(int, re.findall(r"[0-9]+", answer))) != sorted(nums):
        return 0.0
    exact = re.sub(r"[0-9]+", lambda m: f"F({int(m[0])})", " ".join(answer.split()))
    try:
        return float(eval(exact, {"__builtins__": {}, "F": Fraction}) == target)
    except (SyntaxError, TypeError, ZeroDivisionError):
        return 0.0


def score(completions, nums, target, **_):
    return [grade(*row) for row in zip(completions, nums, target)]
