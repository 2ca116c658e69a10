import re

ANSWER = re.compile(r"(?:final )?answer *: *([0-9]{4}-[0-9]{2}-[0-9]{2})\.?", re.I)


def score(data_source, solution_str, ground_truth, extra_info=None):
    text = re.sub(r"[*`\"]", "", solution_str.rpartition("</think>")[2]).strip()
    found = [ANSWER.fullmatch(line.strip()) for line in text.splitlines()]
    dates = {match[1] for match in found if match}
    right = bool(found and found[-1]) and dates == {ground_truth}
    return {"score": float(right), "acc": right}
