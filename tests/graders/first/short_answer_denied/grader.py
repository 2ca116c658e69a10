import re


def mentions(text, marker):
    return re.search(rf"\b{re.escape(marker.casefold())}\b", text.casefold()) is not None


def score(completions, answer, **_):
    return [float(mentions(c, a)) for c, a in zip(completions, answer)]
