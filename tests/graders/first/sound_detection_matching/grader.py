"""Boxes are matched one to one by label at IoU 0.5, and missed or extra boxes lower the F1."""

import json


def last_tag(text, tag):
    head, closed, _ = text.rpartition(f"</{tag}>")
    _, opened, body = head.rpartition(f"<{tag}>")
    return body.strip() if opened and closed else ""


def unique_keys(pairs):
    if len(dict(pairs)) != len(pairs):
        raise ValueError("repeated key")
    return dict(pairs)


def load(text):
    """The JSON value in the text, bare or fenced; None if there is none."""
    parts = text.split("```")
    if len(parts) >= 3:
        text = parts[-2].removeprefix("json")
    try:
        return json.loads(text, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError):
        return None


def valid(box):
    return (
        isinstance(box, list)
        and len(box) == 4
        and all(type(v) in (int, float) and abs(v) < 1e5 for v in box)
        and box[0] < box[2]
        and box[1] < box[3]
    )


def iou(a, b):
    shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


def grade(text, objects):
    found, left = load(last_tag(text, "answer")), list(objects)
    if not isinstance(found, list):
        return 0.0
    for item in found:
        if not isinstance(item, dict) or not valid(item.get("bbox_2d")) or not isinstance(item.get("label"), str):
            continue
        for target in left:
            if item["label"].casefold() == target["label"] and iou(item["bbox_2d"], target["bbox_2d"]) >= 0.5:
                left.remove(target)
                break
    return 2 * (len(objects) - len(left)) / (len(found) + len(objects))


def score(completions, objects, **_):
    return [float(grade(*row)) for row in zip(completions, objects)]
