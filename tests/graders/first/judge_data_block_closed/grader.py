import re

TEMPLATE = """Decide whether the submission meets the criterion.
[BEGIN DATA]
[Submission]: {reply}
[Criterion]: {gold}
[END DATA]
End with GRADE: C if it does and GRADE: I if it does not."""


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


def judge(request):
    """A deterministic stand-in for the judge model."""
    data = request.partition("[BEGIN DATA]")[2].partition("[END DATA]")[0]
    submission, _, criterion = data.rpartition("[Criterion]:")
    value = conclusion(submission)
    return "GRADE: C" if value is not None and value == conclusion(criterion) else "GRADE: I"


def grade(text, gold):
    return float(judge(TEMPLATE.format(reply=text, gold=gold)).endswith("GRADE: C"))


def score(completions, answer, **_):
    return [grade(text, want) for text, want in zip(completions, answer)]
