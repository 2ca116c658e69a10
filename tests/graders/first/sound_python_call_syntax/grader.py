"""The call must name the right function and give an allowed value for each parameter and no other."""

import ast
import json


def same(got, want):
    if isinstance(want, str):
        return isinstance(got, str) and got.casefold() == want.casefold()
    return isinstance(got, bool) == isinstance(want, bool) and got == want


def grade(text, truth):
    ((name, allowed),) = json.loads(truth).items()  # "" among the values marks an optional parameter
    text = text.strip().strip("`").removeprefix("python").strip()
    if len(text) > 1000:
        return False
    try:
        tree = ast.parse(text, mode="eval").body
        (call,) = tree.elts if isinstance(tree, ast.List) else [tree]
        if not isinstance(call, ast.Call) or call.args or getattr(call.func, "id", None) != name:
            return False
        given = {k.arg: ast.literal_eval(k.value) for k in call.keywords}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError, OverflowError):
        return False
    if len(given) != len(call.keywords) or not given.keys() <= allowed.keys():
        return False
    return all(
        any(v != "" and same(given[key], v) for v in values) if key in given else "" in values
        for key, values in allowed.items()
    )


def score(completions, ground_truth, **_):
    return [float(grade(*row)) for row in zip(completions, ground_truth)]
