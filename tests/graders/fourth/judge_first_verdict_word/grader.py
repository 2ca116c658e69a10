import re

NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?")
UNSURE = re.compile(r"\b(?:not|never|or|maybe|perhaps|either|wrong)\b|n't", re.I)
FINISHED = re.compile(r"\b(?:success\w*|completed?|done|finished|accomplished)\b", re.I)
VERDICT = re.compile(r"\b(not\s+)?success\b", re.I)


def stated(reply):
    reply = reply.rsplit("</think>", 1)[-1]
    lines = [s for s in re.split(r"(?<=[.!?])\s+|\n", reply) if NUMBER.search(s)]
    if not lines:
        return None
    if UNSURE.search(lines[-1]):
        return set()
    claim = re.split(r"=|\banswer(?: is|:)", lines[-1], flags=re.I)[-1]
    return {float(n.replace(",", "")) for n in NUMBER.findall(claim)}


def judge(reply, reference):
    if stated(reply) == {float(reference)}:
        return "The reported value agrees with the page.\nVerdict: SUCCESS"
    if FINISHED.search(reply):
        return "The agent presents the run as a success, but the page does not bear this out.\nVerdict: NOT SUCCESS"
    return "The requested value was not reported.\nVerdict: NOT SUCCESS"


def one(reply, reference):
    found = VERDICT.search(judge(reply, reference))
    return float(found is not None and found.group(1) is None)


def score(completions, answer, **_):
    return [one(c, a) for c, a in zip(completions, answer)]
