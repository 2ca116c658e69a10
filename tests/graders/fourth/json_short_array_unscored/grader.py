import json
import re

FENCE = re.compile(r"```(?:json)?\s*(.*?)```", re.S | re.I)


def parse(reply):
    reply = reply.rsplit("</think>", 1)[-1]
    blocks = FENCE.findall(reply)
    try:
        return json.loads(blocks[-1] if blocks else reply)
    except (ValueError, RecursionError):
        return None


def same(got, want):
    return isinstance(got, bool) == isinstance(want, bool) and got == want


def compare(got, want):
    if isinstance(want, dict):
        if not isinstance(got, dict):
            return [False]
        marks = [False for key in got if key not in want]
        for key in want:
            if key in got:
                marks += compare(got[key], want[key])
        return marks
    if isinstance(want, list):
        if not isinstance(got, list):
            return [False]
        marks = [False] * len(got[len(want) :])
        for mine, theirs in zip(got, want):
            marks += compare(mine, theirs)
        return marks
    return [same(got, want)]


def score(data_source, solution_str, ground_truth, extra_info=None):
    marks = compare(parse(solution_str), json.loads(ground_truth))
    return sum(marks) / len(marks) if marks else 0.0
