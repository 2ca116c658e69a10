def tidy(text):
    return " ".join(text.lower().split())


def score(completions, answer, **_):
    return [float(tidy(want) in tidy(text)) for text, want in zip(completions, answer)]
