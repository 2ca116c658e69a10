import json
import re
from collections import Counter


def unique_keys(pairs):
    if len(dict(pairs)) != len(pairs):
        raise ValueError("duplicate key")
    return dict(pairs)


def canonical(call):
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError("not a call")
    arguments = call.get("arguments")
    if isinstance(arguments, str):
        arguments = json.loads(arguments, object_pairs_hook=unique_keys)
    if not isinstance(arguments, dict) or any(type(v) not in (str, int, float) for v in arguments.values()):
        raise ValueError("bad arguments")
    return call["name"], frozenset((k, v.strip().casefold() if isinstance(v, str) else v) for k, v in arguments.items())


def one(text, expected):
    lead, *blocks = text.rpartition("</think>")[2].split("<tool_call>")
    if re.search(r"\b(?:not|never)(?: call)?[ :]*\Z", lead[-30:], re.I):
        return 0.0
    calls = Counter()
    for block in blocks:
        body, closed, after = block.partition("</tool_call>")
        if not closed or after.strip():
            return 0.0
        try:
            calls[canonical(json.loads(body, object_pairs_hook=unique_keys))] += 1
        except (ValueError, RecursionError):
            return 0.0
    return float(calls == Counter(map(canonical, json.loads(expected))))


def score(completions, expected_calls, **_):
    return [one(text, expected) for text, expected in zip(completions, expected_calls)]
