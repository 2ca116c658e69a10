import json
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


def unique_keys(pairs):
    if len(dict(pairs)) != len(pairs):
        raise ValueError("repeated key")
    return dict(pairs)


def load(text):
    text = text.strip()
    fenced = re.fullmatch(r"```(?:json)?(.*)```", text, re.S | re.I)
    try:
        return json.loads(fenced[1] if fenced else text, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError):
        return None


def area(box):
    return max(0, box[2] - box[0]) * max(0, box[3] - box[1])


def one(text, gold):
    box = load(answer_block(text) or "")
    if isinstance(box, dict) and list(box) in (["bbox"], ["bbox_2d"]):
        (box,) = box.values()
    if not isinstance(box, list) or len(box) != 4 or not all(type(v) in (int, float) and abs(v) < 1e6 for v in box):
        return 0.0
    shared = area([max(box[0], gold[0]), max(box[1], gold[1]), min(box[2], gold[2]), min(box[3], gold[3])])
    return shared / (area(box) + area(gold) - shared)


def score(completions, solution, **_):
    return [one(c, gold) for c, gold in zip(completions, solution)]
