import re


def endings(text):
    return re.findall(r"(?<=[^\s.!?])([.!?])[.!?]*[\"')*]*(?=\s|$)", text)


def follows(rule, args, text):
    if rule == "ratio:sentence_type":
        marks = endings(text)
        return marks.count(".") == 2 * marks.count("?")
    if rule == "count:word_count_range":
        return args["min_words"] <= len(re.findall(r"\w+(?:['-]\w+)*", text)) <= args["max_words"]
    if rule == "count:numbers":
        return len(re.findall(r"\d+(?:[.,:]\d+)*", text)) == args["N"]
    return False


def one(text, rules, arguments):
    if not re.search(r"[^\W\d_]", text):
        return 0.0
    return float(all(follows(rule, args, text) for rule, args in zip(rules, arguments)))


def score(completions, instruction_id_list, kwargs, **_):
    return [one(*row) for row in zip(completions, instruction_id_list, kwargs)]
