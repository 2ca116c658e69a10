import re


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


def words(text):
    return re.findall(r"\w+", text.casefold())


def one(text, gold):
    got, want = words(answer_block(text) or ""), words(gold)
    if got == want:
        return 1.0
    return 0.5 * sum(a == b for a, b in zip(got, want)) / max(len(got), len(want))


def score(completions, answer, **_):
    return [one(c, gold) for c, gold in zip(completions, answer)]
