import ast
import json
import re


def parse_call(text):
    text = re.sub(r"\A```(?:python)?", "", text.rpartition("</think>")[2].strip()).strip("` \r\n")
    if len(text) > 2000:
        return None
    try:
        node = ast.parse(text, mode="eval").body
        if isinstance(node, ast.List) and len(node.elts) == 1:
            node = node.elts[0]
        if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name) or node.args:
            return None
        arguments = {word.arg: ast.literal_eval(word.value) for word in node.keywords}
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
        return None
    return (node.func.id, arguments) if len(arguments) == len(node.keywords) else None


def standard(value):
    return value.strip().casefold() if isinstance(value, str) else value


def one(text, name, possible):
    call, allowed = parse_call(text), json.loads(possible)
    if call is None or call[0] != name or call[1].keys() != allowed.keys():
        return 0.0
    return float(all(standard(value) in [standard(v) for v in allowed[key]] for key, value in call[1].items()))


def score(completions, function_name, possible_arguments, **_):
    return [one(*row) for row in zip(completions, function_name, possible_arguments)]
