import json
import re

GENRES = {"comedy", "drama", "horror", "thriller", "western"}


def grade(text, want):
    fenced = re.search(r"```(?:json)?(.*?)```", text, re.S)
    try:
        film = json.loads(fenced[1] if fenced else text)
    except (ValueError, RecursionError):
        return 0.0
    if not isinstance(film, dict) or film.keys() != want.keys():
        return 0.0
    if film["genre"] not in GENRES:
        return 0.0
    return float(film == want)


def score(completions, expected, **_):
    return [grade(text, want) for text, want in zip(completions, expected)]
