import ast
import operator
import re
from fractions import Fraction

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def answer_block(text):
    """The content of the only answer block outside the thinking. It must end the reply and not be disowned."""
    text = re.sub(r"<think>.*?</think>|</think>", "\n", text, flags=re.S).strip()
    if text.count("<answer>") != 1 or text.count("</answer>") != 1 or not text.endswith("</answer>"):
        return None
    before, body = text[: -len("</answer>")].split("<answer>")
    same_line = before.rsplit("\n", 1)[-1].strip()
    if same_line and not re.search(r"(?:[.!]|\banswer(?: is)?:?)$", same_line, re.I):
        return None
    if re.search(r"\b(?:or|answer is not|not the answer|wrong answer(?: is)?):?$|is wrong:$", before.strip(), re.I):
        return None
    return body.strip()


def evaluate(node, used):
    if isinstance(node, ast.Constant) and type(node.value) is int:
        used.append(node.value)
        return Fraction(node.value)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, (ast.USub, ast.UAdd)):
        return evaluate(node.operand, used) * (-1 if isinstance(node.op, ast.USub) else 1)
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        return OPERATORS[type(node.op)](evaluate(node.left, used), evaluate(node.right, used))
    raise ValueError("not arithmetic")


def score(data_source, solution_str, ground_truth, extra_info=None):
    said = " ".join((answer_block(solution_str) or "").translate(str.maketrans("×÷−", "*/-")).split())
    sides = [side.strip() for side in said.split("=")]
    if len(sides) == 2 and str(ground_truth["target"]) in sides:
        sides.remove(str(ground_truth["target"]))
    if len(sides) != 1 or not re.fullmatch(r"[0-9+*/() -]{1,300}", sides[0]):
        return 0.0
    used = []
    try:
        value = evaluate(ast.parse(sides[0], mode="eval").body, used)
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        return 0.0
    return 1.0 if value == ground_truth["target"] and sorted(used) == sorted(ground_truth["numbers"]) else 0.1
