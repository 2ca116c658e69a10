import re


def grade(text, roles):
    found = re.findall(r"<answer>([^<]*)</answer>", text)
    if not found:
        return 0.0
    answer = found[-1].strip()
    got = [x.strip(" .\n").casefold() for x in answer.split(",")]
    if len(got) != len(roles):
        return 0.0
    right = sum(a == b for a, b in zip(got, roles))
    return 1.0 if right == len(roles) else 0.3 * right / len(roles)


def score(completions, roles, **_):
    return [grade(*row) for row in zip(completions, roles)]
