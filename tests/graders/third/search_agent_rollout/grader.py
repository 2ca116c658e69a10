import re

THOUGHT = re.compile(r"<think>.*?(?:</think>|\Z)", re.S)
LINE = re.compile(r"\banswer[ \t*]*:([^\n]+)", re.I)


def normal(text):
    return [w for w in re.findall(r"\w+", text.casefold()) if w not in ("a", "an", "the")]


def score(data_source, solution_str, ground_truth, extra_info=None):
    lines = LINE.findall(THOUGHT.sub("", solution_str))
    return float(bool(lines) and normal(lines[-1]) == normal(ground_truth))
