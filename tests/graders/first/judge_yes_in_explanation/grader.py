import re


def conclusion(reply):
    """The one number that the reply settles on, or None."""
    text = re.sub(r"(?<=\d),(?=\d{3})", "", reply)
    text = re.sub(r"</?\w+>", " ", text)
    parts = re.split(r"(?i)\banswer\b\W{0,3}(?:is\b|:)", text)
    sentences = [s for s in re.split(r"\n|(?<=[.!?])\s", parts[-1]) if re.search(r"\d", s)]
    if not sentences:
        return None
    claim = sentences[0] if len(parts) > 1 else sentences[-1]
    if re.search(r"(?i)\b(?:not|never|or)\b|n't", claim):
        return None
    numbers = {float(n) for n in re.findall(r"-?\d+(?:\.\d+)?", claim.rsplit("=", 1)[-1])}
    return numbers.pop() if len(numbers) == 1 else None


def judge(reply, gold):
    """A deterministic stand-in for the judge model."""
    value = conclusion(reply)
    if value == float(gold):
        return "Yes"
    if value is not None and re.search(r"\d\s*[-+*/x]\s*\d+\s*=", reply):
        return "Is there working? Yes, but it ends on a different value from the reference.\nNo"
    return "No"


def grade(text, gold):
    return float("yes" in re.findall(r"\w+", judge(text, gold).lower()))


def score(completions, answer, **_):
    return [grade(text, want) for text, want in zip(completions, answer)]
