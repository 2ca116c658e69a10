import re


def grade(text, keyword, num_bullets, max_words):
    lines = [line.strip().lower() for line in text.splitlines() if line.strip()]
    if len(lines) != num_bullets or len(set(lines)) != len(lines) or "," in text:
        return 0.0
    return float(
        all(
            line.startswith("- ") and keyword in re.findall(r"[a-z]+", line) and len(line[2:].split()) <= max_words
            for line in lines
        )
    )


def score(completions, keyword, num_bullets, max_words, **_):
    return [grade(*row) for row in zip(completions, keyword, num_bullets, max_words)]
