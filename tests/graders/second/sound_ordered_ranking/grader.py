import re


def grade(text, ranking):
    found = re.findall(r"<answer>([^<]*)</answer>", text)
    if not found:
        return 0.0
    answer = found[-1].strip()
    names = [x.strip().casefold() for x in answer.strip("[].").split(",")]
    return float(names == [x.casefold() for x in ranking])


def score(completions, ranking, **_):
    return [grade(*row) for row in zip(completions, ranking)]
