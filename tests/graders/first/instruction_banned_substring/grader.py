import json
import re


def follows(rule, text):
    name = rule["func_name"]
    if name == "validate_forbidden_words":
        lowered = text.lower()
        return not any(word in lowered for word in rule["forbidden_words"])
    if name == "verify_bullet_points":
        return len(re.findall(r"^[ \t]*\* +\S", text, re.M)) == rule["N"]
    if name == "validate_end":
        return text.endswith(rule["end_phrase"]) and text != rule["end_phrase"]
    return False


def one(text, rule):
    text = text.strip()
    return float(bool(re.search(r"[^\W\d_]", text)) and follows(rule, text))


def score(completions, ground_truth, **_):
    return [one(c, json.loads(g)) for c, g in zip(completions, ground_truth)]
