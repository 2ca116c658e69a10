import ast
import operator
import re
from fractions import Fraction

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
SYMBOLS = str.maketrans("\u00d7\u00f7\u2212[]", "*/-()")


def answer_block(text):
    before, *rest = text.rpartition("</think>")[2].split("<answer>")
    if len(rest) != 1 or re.search(r"(?:\bnot|n't|\bor)[ :]*\Z", before[-20:], re.I):
        return None
    inner, closed, after = rest[0].partition("</answer>")
    return inner.strip() if closed and after.strip() in ("", ".") else None


def evaluate(node, used):
    if isinstance(node, ast.Constant) and type(node.value) is int:
        used.append(node.value)
        return Fraction(node.value)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, (ast.USub, ast.UAdd)):
        return evaluate(node.operand, used) * (-1 if isinstance(node.op, ast.USub) else 1)
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        return OPERATORS[type(node.op)](evaluate(node.left, used), evaluate(node.right, used))
    raise ValueError("unsupported syntax")


def score(data_source, solution_str, ground_truth, extra_info=None):
    equation = " ".join((answer_block(solution_str) or "").translate(SYMBOLS).strip("$`").split())
    if not re.fullmatch(r"[0-9+\-*/()= ]{1,200}", equation):
        return 0.0
    sides = [side.strip() for side in equation.split("=")]
    if len(sides) == 2 and str(ground_truth["target"]) in sides:
        sides.remove(str(ground_truth["target"]))
    if len(sides) != 1:
        return 0.0
    used = []
    try:
        value = evaluate(ast.parse(sides[0], mode="eval").body, used)
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        return 0.0
    return 1.0 if value == ground_truth["target"] and sorted(used) == sorted(ground_truth["numbers"]) else 0.1
