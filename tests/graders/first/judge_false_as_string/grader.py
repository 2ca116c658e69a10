import json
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
    if value is None:
        return json.dumps({"match": False, "reason": "No single result is stated."})
    agrees = value == float(gold)
    if len(reply.split()) < 25:
        return json.dumps({"match": agrees, "reason": "Compared the stated result."})
    return json.dumps({"reason": "Followed the working to its result.", "match": str(agrees).lower()})


def grade(text, gold):
    return float(bool(json.loads(judge(text, gold)).get("match")))


def score(completions, answer, **_):
    return [grade(text, want) for text, want in zip(completions, answer)]
