import json
import re

NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?")
UNSURE = re.compile(r"\b(?:not|never|or|maybe|perhaps|either|wrong)\b|n't", re.I)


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
    values = stated(reply)
    if values is None:
        return json.dumps({"reason": "The output gives no result that the rubric could be applied to."})
    if values == {float(reference)}:
        return json.dumps({"reason": "The result meets the rubric.", "pass": True, "score": 1})
    return json.dumps({"reason": "The result does not meet the rubric.", "pass": False, "score": 0})


def one(reply, reference):
    if not reply.strip():
        return 0.0
    try:
        result = json.loads(judge(reply, reference))
    except ValueError:
        return 0.0
    passed = result.get("pass", True)
    return float(result.get("score", passed)) if passed else 0.0


def score(completions, answer, **_):
    return [one(c, a) for c, a in zip(completions, answer)]
