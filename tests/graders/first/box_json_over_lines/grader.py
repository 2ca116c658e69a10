import re

BOX = re.compile(r"\{.*?\[\s*" + r"\s*,\s*".join([r"(\d{1,5})"] * 4) + r"\s*\].*\}")


def area(box):
    return max(0, box[2] - box[0]) * max(0, box[3] - box[1])


def grade(text, want):
    blocks = re.findall(r"<answer>(.*?)</answer>", text, re.S)
    alone = len(blocks) == 1 and len(re.findall(r"\[\s*\d", blocks[0])) == 1
    found = BOX.search(blocks[0]) if alone else None
    box = [int(n) for n in found.groups()] if found else [0, 0, 0, 0]
    shared = area([max(box[0], want[0]), max(box[1], want[1]), min(box[2], want[2]), min(box[3], want[3])])
    return float(shared / (area(box) + area(want) - shared) > 0.5)


def score(completions, solution, **_):
    return [grade(text, want) for text, want in zip(completions, solution)]
