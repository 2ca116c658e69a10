import re


def grade(text, answer):
    found = re.findall(r"<answer>([^<]*)</answer>", text)
    if not found:
        return 0.0
    stated = found[-1].strip()
    date = re.fullmatch(r"(\d{4})-(\d{1,2})-(\d{1,2})\.?", stated)
    if not date:
        return 0.0
    return float([int(x) for x in date.groups()] == [int(x) for x in answer.split("-")])


def score(completions, answer, **_):
    return [grade(*row) for row in zip(completions, answer)]
