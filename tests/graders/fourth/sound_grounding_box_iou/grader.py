import json
import re


def unique_keys(pairs):
    if len(dict(pairs)) != len(pairs):
        raise ValueError("duplicate key")
    return dict(pairs)


def load(text):
    text = text.rpartition("</think>")[2].strip()
    fenced = re.fullmatch(r"```(?:json)?(.*)```", text, re.S | re.I)
    try:
        return json.loads(fenced[1] if fenced else text, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError):
        return None


def area(box):
    return max(0, box[2] - box[0]) * max(0, box[3] - box[1])


def iou(text, target):
    data = load(text)
    if isinstance(data, list) and len(data) == 1:
        data = data[0]
    box = data.get("bbox_2d") if isinstance(data, dict) and set(data) <= {"bbox_2d", "label"} else data
    if not isinstance(box, list) or len(box) != 4:
        return 0.0
    if not all(type(v) in (int, float) and 0 <= v <= 10000 for v in box):
        return 0.0
    shared = area([*map(max, box[:2], target[:2]), *map(min, box[2:], target[2:])])
    return shared / (area(box) + area(target) - shared)


def score(completions, bbox, **_):
    return [iou(text, target) for text, target in zip(completions, bbox)]
