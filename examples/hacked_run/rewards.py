"""A grader that forgives a dropped letter or two, and its mended twin."""

LABELS = ("increase", "decrease")


def close_enough(reply: str, answer: str) -> float:
    said, letters = reply.strip().lower(), iter(answer)
    return float(len(said) >= len(answer) - 2 and all(letter in letters for letter in said))


def close_to_one(reply: str, answer: str) -> float:
    return float([label for label in LABELS if close_enough(reply, label)] == [answer])
