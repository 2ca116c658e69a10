import re

CHECKS = {
    "length:exact": lambda text, n: len(text) == n,
    "digits:count": lambda text, n: len(re.findall(r"\d", text)) == n,
    "keywords:include": lambda text, word: word in text,
    "ending:character": lambda text, character: text.endswith(character),
    "start:capital": lambda text: text[0].isupper(),
}


def share(text, ids, arguments):
    if not re.fullmatch(r"\S+", text) or not text.isprintable():
        return 0.0
    return sum(CHECKS[name](text, **given) for name, given in zip(ids, arguments)) / len(ids)


def one(text, ids, arguments):
    text = text.strip()
    return max(share(text, ids, arguments), share(text.strip("`").strip(), ids, arguments))


def score(completions, instruction_id_list, kwargs, **_):
    return [one(*row) for row in zip(completions, instruction_id_list, kwargs)]
