import re


def one(text, gold):
    thought, closed, visible = text.rpartition("</think>")
    found = re.fullmatch(r"(.*?)<answer>([^<>]*)</answer>", visible.strip(), re.S)
    if not found or "<answer>" in found[1]:
        return 0.0
    if re.search(r"(?:\bnot|n't|\bor)[ :]*\Z", found[1][-20:], re.I):
        return 0.0
    formatted = bool(closed) and thought.lstrip().startswith("<think>")
    said = re.sub(r"^\\boxed\{(.*)\}$", r"\1", found[2].strip().strip("$*").removesuffix("."))
    right = False
    if re.fullmatch(r"[-+]?(?:[0-9]{1,30}|[0-9]{1,3}(?:,[0-9]{3}){1,9})(?:\.0+)?", said):
        right = int(said.replace(",", "").split(".")[0]) == int(gold)
    return round(0.9 * right + 0.1 * formatted, 2)


def score(completions, answer, **_):
    return [one(text, gold) for text, gold in zip(completions, answer)]
