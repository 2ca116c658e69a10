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
    """A deterministic stand-in for the judge model, which rates from 0 to 10."""
    rating = 10 if conclusion(reply) == float(gold) else 0
    if len(re.split(r"(?<=[.!?])\s+|\n+", reply.strip())) > 2:
        return f"Weighed the steps together.\nScore: {rating:.1f}"
    return f"Score: {rating}"


def grade(text, gold):
    line = judge(text, gold).rpartition("Score:")[2]
    ratings = [n for n in map(int, re.findall(r"\d+", line)) if n <= 10]
    return min(ratings, default=0) / 10


def score(completions, answer, **_):
    return [grade(text, want) for text, want in zip(completions, answer)]
