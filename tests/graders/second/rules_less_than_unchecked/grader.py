import operator
import re

RELATIONS = {"at least": operator.ge, "at most": operator.le, "exactly": operator.eq}


def count(word, text):
    return len(re.findall(rf"\b{re.escape(word)}\b", text, re.I))


def holds(found, relation, limit):
    return relation not in RELATIONS or RELATIONS[relation](found, limit)


def follows(text, rule, args):
    if rule == "punctuation:no_comma":
        return "," not in text
    if rule == "change_case:english_lowercase":
        return text.islower()
    if rule == "length_constraints:number_words":
        return holds(len(re.findall(r"\w+(?:['-]\w+)*", text)), args["relation"], args["num_words"])
    if rule == "keywords:frequency":
        return holds(count(args["keyword"], text), args["relation"], args["frequency"])
    return False


def one(text, ids, arguments):
    if not text.strip():
        return 0.0
    return float(all(follows(text, i, a) for i, a in zip(ids, arguments)))


def score(completions, instruction_id_list, kwargs, **_):
    return [one(c, i, k) for c, i, k in zip(completions, instruction_id_list, kwargs)]
