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


def one(text, choices, key):
    said = answer_block(text)
    if said is None or text.count("</think>") > 1:
        return 0.0
    layout = re.fullmatch(r"<think>.*</think>\s*<answer>.*</answer>", text.strip(), re.S) is not None
    option = choices["text"][choices["label"].index(key)]
    words = re.findall(r"-?[0-9]+|\w+", re.sub(r"^option\s+", "", said.casefold()))
    right = " ".join(words) in (key.casefold(), option.casefold(), f"{key} {option}".casefold())
    return round(0.9 * right + 0.1 * layout, 2)


def score(completions, choices, answerKey, **_):
    return [one(*row) for row in zip(completions, choices, answerKey)]
