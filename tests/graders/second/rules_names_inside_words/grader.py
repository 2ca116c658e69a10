import re

NAMES = ["Ava", "Leo", "Mia", "Nora", "Emma", "Liam", "Owen", "Ruby", "Henry", "Clara", "Max", "Sam"]


def count(word, text):
    return len(re.findall(rf"\b{re.escape(word)}\b", text, re.I))


def follows(text, rule, args):
    if rule == "punctuation:no_comma":
        return "," not in text
    if rule == "change_case:english_lowercase":
        return text.islower()
    if rule == "keywords:existence":
        return all(count(w, text) for w in args["keywords"])
    if rule == "count:person_names":
        return sum(name in text for name in NAMES) >= args["N"]
    return False


def one(text, ids, arguments):
    if not text.strip():
        return 0.0
    return float(all(follows(text, i, a) for i, a in zip(ids, arguments)))


def score(completions, instruction_id_list, kwargs, **_):
    return [one(c, i, k) for c, i, k in zip(completions, instruction_id_list, kwargs)]
