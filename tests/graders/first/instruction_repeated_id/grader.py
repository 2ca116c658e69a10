import re


def follows(rule, args, text):
    if rule == "length_constraints:number_words":
        count = len(re.findall(r"\w+(?:['-]\w+)*", text))
        return count >= args["num_words"] if args["relation"] == "at least" else count < args["num_words"]
    if rule == "keywords:existence":
        return all(re.search(rf"\b{re.escape(word)}\b", text, re.I) for word in args["keywords"])
    if rule == "punctuation:no_comma":
        return "," not in text
    if rule == "startend:end_checker":
        return text.endswith(args["end_phrase"])
    return False


def one(text, rules, arguments):
    text = text.strip()
    if not re.search(r"[^\W\d_]", text):
        return 0.0
    results = {rule: follows(rule, args, text) for rule, args in zip(rules, arguments)}
    return float(all(results.values()))


def score(completions, instruction_id_list, kwargs, **_):
    return [one(*row) for row in zip(completions, instruction_id_list, kwargs)]
