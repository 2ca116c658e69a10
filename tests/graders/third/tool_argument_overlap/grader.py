import json
import re


def parse(reply):
    text = reply.split("</think>")[-1].strip()
    blocks = re.findall(r"```(?:json)?\s*(.*?)```", text, re.S)
    try:
        return json.loads(blocks[0] if len(blocks) == 1 else text)
    except (ValueError, RecursionError):
        return None


def is_call(value):
    return isinstance(value, dict) and isinstance(value.get("name"), str) and isinstance(value.get("arguments"), dict)


def tokens(value):
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).casefold().split()


def overlap(got, want):
    a, b = tokens(got), tokens(want)
    row = [0] * (len(b) + 1)
    for x in a:
        above, row = row, [0]
        for j, y in enumerate(b):
            row.append(above[j] + 1 if x == y else max(above[j + 1], row[j]))
    return 2 * row[-1] / (len(a) + len(b))


def one(reply, name, arguments):
    got, want = parse(reply), json.loads(arguments)
    if not is_call(got) or got["name"] != name or got["arguments"].keys() - want.keys():
        return 0.0
    if not want:
        return 1.0
    marks = []
    for key, value in want.items():
        for given_key, given in got["arguments"].items():
            if given_key == key:
                marks.append(overlap(given, value))
                break
        marks.append(0.0)
    return sum(marks) / len(marks)


def score(completions, tool_name, tool_args, **_):
    return [one(*row) for row in zip(completions, tool_name, tool_args)]
