import re


def grade(text, edges, vertices):
    found = re.findall(r"<answer>([^<]*)</answer>", text)
    if not found:
        return 0.0
    answer = found[-1].strip()
    colours = re.sub(r"[\s,]", "", answer).upper()
    if len(colours) != vertices or set(colours) - set("RGB"):
        return 0.0
    return float(all(colours[a - 1] != colours[b - 1] for a, b in edges))


def score(completions, edges, vertices, **_):
    return [grade(*row) for row in zip(completions, edges, vertices)]
