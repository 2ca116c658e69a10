import re

LABEL = re.compile(r"^[ \t*]*(?:final )?answer[ \t*]*:(.+)$", re.I | re.M)


def extract(reply):
    reply = reply.rpartition("</think>")[2]
    labelled = LABEL.findall(reply)
    return labelled[-1] if labelled else reply


def normal(text):
    return " ".join(re.findall(r"\w+", text.casefold()))


def one(reply, letter, options):
    accepted = {normal(letter), normal(letter + " " + options["ABCD".index(letter)])}
    return float(normal(extract(reply)) in accepted)


def score(completions, answer, choices, **_):
    return [one(c, a, o) for c, a, o in zip(completions, answer, choices)]
