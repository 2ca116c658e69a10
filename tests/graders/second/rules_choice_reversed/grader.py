import json
import re


def count(word, text):
    return len(re.findall(rf"\b{re.escape(word)}\b", text, re.I))


def follows(text, rule):
    if rule["func_name"] == "choice":
        return any(text in option for option in rule["options"])
    if rule["func_name"] == "no_commas":
        return "," not in text
    if rule["func_name"] == "keywords":
        return all(count(w, text) for w in rule["keyword_list"])
    return False


def score(completions, ground_truth, **_):
    return [float(bool(c.strip()) and follows(c.strip(), json.loads(g))) for c, g in zip(completions, ground_truth)]
