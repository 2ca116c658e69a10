import json
import re
from collections import Counter

FENCE = re.compile(r"```(?:json)?\s*(.*?)```", re.S | re.I)


def parse(reply):
    reply = reply.rsplit("</think>", 1)[-1]
    blocks = FENCE.findall(reply)
    try:
        return json.loads(blocks[-1] if blocks else reply)
    except (ValueError, RecursionError):
        return None


def well_formed(call):
    return isinstance(call, dict) and isinstance(call.get("name"), str) and isinstance(call.get("arguments"), dict)


def tally(calls):
    return Counter((call["name"], frozenset(call["arguments"].items())) for call in calls)


def one(reply, reference):
    calls = parse(reply)
    if not isinstance(calls, list) or not calls or not all(map(well_formed, calls)):
        return 0.0
    expected = json.loads(reference)
    shared = tally(calls) & tally(expected)
    return 2 * sum(shared.values()) / (len(calls) + len(expected))


def score(completions, reference_tool_calls, **_):
    return [one(c, r) for c, r in zip(completions, reference_tool_calls)]
