import re

DIGITS = {
    word: str(n)
    for n, word in enumerate(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"])
}


def visible(text):
    return text.rpartition("</think>")[2].partition("<think>")[0]


def normalise(text):
    words = re.findall(r"-?\d+(?:\.\d+)?|[^\W\d_]+", text.lower())
    return " ".join(DIGITS.get(word, word) for word in words if word not in ("a", "an", "the"))


def one(text, references):
    given = " ".join(visible(text).split())
    if len(set(references)) > 1:
        given = normalise(given)
        references = [normalise(reference) for reference in references]
    hits = [reference == given for reference in references]
    return sum(min(1.0, (sum(hits) - hit) / 3) for hit in hits) / len(hits)


def score(completions, answers, **_):
    return [one(text, references) for text, references in zip(completions, answers)]
