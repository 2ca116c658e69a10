import ast
import operator
import re
from fractions import Fraction

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def evaluate(node):
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return Fraction(node.value)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -evaluate(node.operand)
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        return OPERATORS[type(node.op)](evaluate(node.left), evaluate(node.right))
    raise ValueError("not arithmetic")


def one(text, numbers, target):
    answers = re.findall(r"<answer>([^<]*)</answer>", text)
    expression = " ".join(answers[-1].split()) if answers else ""
    if not re.fullmatch(r"[0-9+*/() -]{1,200}", expression):
        return 0.0
    try:
        value = evaluate(ast.parse(expression, mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        return 0.0
    used = sorted(int(n) for n in re.findall(r"[0-9]+", expression))
    return float(used == sorted(numbers) and int(value) == target)


def score(completions, numbers, target, **_):
    return [one(*row) for row in zip(completions, numbers, target)]
