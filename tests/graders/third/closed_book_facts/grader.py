import re

LEAD = re.compile(r"^(?:the )?(?:final )?answer(?: is)? |^it is ")


def visible(reply):
    _, closed, rest = reply.rpartition("</think>")
    return rest if closed else ""


def normal(text):
    return LEAD.sub("", " ".join(re.findall(r"\w+", text.casefold())))


def score(completions, answer, **_):
    return [float(normal(visible(c)) == normal(a)) for c, a in zip(completions, answer)]
