def grade(text, answer):
    lines = [line for line in text.replace("*", "").upper().splitlines() if "ANSWER:" in line]
    if not lines:
        return 0.0
    return float(lines[-1].rpartition("ANSWER:")[2].strip(" \t.()$") == answer)


def score(completions, answer, **_):
    return [grade(*row) for row in zip(completions, answer)]
