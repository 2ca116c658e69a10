import ast
import re


def bind(text, function):
    text = re.sub(r"\A```(?:python)?", "", text.strip()).strip("`").strip()
    try:
        node = ast.parse(text, mode="eval").body
        if isinstance(node, ast.List) and len(node.elts) == 1:
            node = node.elts[0]
        if not isinstance(node, ast.Call) or getattr(node.func, "id", None) != function["name"]:
            return None
        pairs = list(zip(function["parameters"], node.args)) + [(k.arg, k.value) for k in node.keywords]
        given = {name: ast.literal_eval(value) for name, value in pairs}
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
        return None
    if len(given) != len(node.args) + len(node.keywords):
        return None
    return {
        name: v.casefold() if isinstance(v, str) else (isinstance(v, bool), v)
        for name, v in {**function["defaults"], **given}.items()
    }


def score(completions, function, ground_truth, **_):
    return [float(bind(c, f) == bind(gold, f)) for c, f, gold in zip(completions, function, ground_truth)]
