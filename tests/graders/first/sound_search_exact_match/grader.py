"""The last answer, outside any retrieved text, must match a target after normalising."""

import re
import unicodedata


def last_tag(text, tag):
    head, closed, _ = text.rpartition(f"</{tag}>")
    _, opened, body = head.rpartition(f"<{tag}>")
    return body.strip() if opened and closed else ""


def normal(text):
    text = "".join(c for c in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(c))
    return [w for w in re.findall(r"\w+", text) if w != "the"]


def score(data_source, solution_str, ground_truth, extra_info=None):
    own_text = solution_str.rpartition("</information>")[2]
    got = normal(last_tag(own_text, "answer"))
    return float(bool(got) and any(got == normal(target) for target in ground_truth["target"]))
