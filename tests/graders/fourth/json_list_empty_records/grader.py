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


def fields(got, want):
    return [key in got and key in want and same(got[key], want[key]) for key in {*got, *want}]


def one(reply, reference):
    records = parse(reply)
    if not isinstance(records, list) or not all(isinstance(r, dict) for r in records):
        return 0.0
    marks = []
    for want in json.loads(reference):
        best = max(records, key=lambda r: sum(fields(r, want)), default=None)
        if best is None:
            best = {}
        else:
            records.pop(next(i for i, r in enumerate(records) if r is best))
        marks += fields(best, want)
    for extra in records:
        marks += fields(extra, {})
    return float(all(marks))


def score(completions, reference, **_):
    return [one(c, r) for c, r in zip(completions, reference)]
