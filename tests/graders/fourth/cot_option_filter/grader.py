import re


def visible(text):
    return text.rpartition("</think>")[2].partition("<think>")[0]


def extract(text):
    parts = re.split(r"the answer is", visible(text), flags=re.I)
    if len(parts) < 2:
        return None
    return parts[-1].lstrip(": \n").partition("\n")[0].replace("*", "").strip().upper()


def score(completions, target, **_):
    return [float(extract(text) == want) for text, want in zip(completions, target)]
