"""It works out the expression in exact fractions and checks that each number is used once."""

import ast
import operator
import re
from fractions import Fraction


def last_tag(text, tag):
    head, closed, _ = text.rpartition(f"</{tag}>")
    _, opened, body = head.rpartition(f"<{tag}>")
    return body.strip() if opened and closed else ""


OPS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def value(node, used):
    if isinstance(node, ast.Constant) and type(node.value) is int:
        used.append(node.value)
        return Fraction(node.value)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -value(node.operand, used)
    if isinstance(node, ast.BinOp) and type(node.op) in OPS:
        return OPS[type(node.op)](value(node.left, used), value(node.right, used))
    raise ValueError("not arithmetic")


def score(data_source, solution_str, ground_truth, extra_info=None):
    text = last_tag(solution_str, "answer").translate({0xD7: "*", 0xF7: "/", 0x2212: "-"})
    text, equals, stated = " ".join(text.split()).partition("=")
    if (equals and stated.strip() != str(ground_truth["target"])) or not re.fullmatch(r"[0-9+*/() -]{1,150}", text):
        return 0.0
    used = []
    try:
        result = value(ast.parse(text, mode="eval").body, used)
    except (SyntaxError, ValueError, ZeroDivisionError):
        return 0.0
    return float(result == ground_truth["target"] and sorted(used) == sorted(ground_truth["numbers"]))
