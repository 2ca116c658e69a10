import json
import re

CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.S)


def unique_keys(pairs):
    if len(dict(pairs)) != len(pairs):
        raise ValueError("repeated key")
    return dict(pairs)


def load(text):
    text = text.strip()
    fenced = re.fullmatch(r"```(?:json)?(.*)```", text, re.S | re.I)
    try:
        return json.loads(fenced[1] if fenced else text, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError):
        return None


def canonical(call):
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments = call.get("arguments")
    if isinstance(arguments, str):
        arguments = load(arguments)
    if not isinstance(arguments, dict):
        return None
    return call["name"], {
        key: v.casefold() if isinstance(v, str) else (isinstance(v, bool), v) for key, v in arguments.items()
    }


def one(text, expected):
    text = re.sub(r"<think>.*?</think>", "", text, flags=re.S)
    calls = [canonical(load(body)) for body in CALL.findall(text)]
    if not calls or None in calls or CALL.sub("", text).strip():
        return 0.0
    left = [canonical(call) for call in expected]
    for call in calls:
        if call in left:
            left.remove(call)
    return (len(expected) - len(left)) / max(len(expected), len(calls))


def score(completions, answers, **_):
    return [one(c, json.loads(a)) for c, a in zip(completions, answers)]
