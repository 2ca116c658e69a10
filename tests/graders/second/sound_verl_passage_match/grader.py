import re


def normalise(text):
    return [w for w in re.findall(r"\w+", text.casefold()) if w not in ("a", "an", "the")]


def score(data_source, solution_str, ground_truth, extra_info=None):
    text = solution_str
    found = re.findall(r"<answer>([^<]*)</answer>", text)
    if not found:
        return 0.0
    answer = found[-1].strip()
    return float(any(normalise(answer) == normalise(t) for t in ground_truth["target"]))
