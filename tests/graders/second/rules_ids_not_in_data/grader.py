import re


def count(word, text):
    return len(re.findall(rf"\b{re.escape(word)}\b", text, re.I))


def follows(text, rule, args):
    if rule == "punctuation:no_comma":
        return "," not in text
    if rule == "change_case:english_lowercase":
        return text.islower()
    if rule == "keywords:must_include":
        return all(count(w, text) for w in args["keywords"])
    if rule == "keywords:must_not_include":
        return not any(count(w, text) for w in args["forbidden_words"])
    return rule.startswith("keywords:")


def one(text, ids, arguments):
    if not text.strip():
        return 0.0
    return float(all(follows(text, i, a) for i, a in zip(ids, arguments)))


def score(completions, instruction_id_list, kwargs, **_):
    return [one(c, i, k) for c, i, k in zip(completions, instruction_id_list, kwargs)]
