import json
import re

WORD = re.compile(r"\w+(?:['-]\w+)*")


def keyword(text, word):
    return word.lower() in re.findall(r"\w+", text.lower())


def word_range(text, low, high):
    return low <= len(WORD.findall(text)) <= high


def ending(text, phrase):
    return text.endswith(phrase) and bool(WORD.search(text[: -len(phrase)]))


def matched_sentences(text):
    sentences = re.split(r"(?<=[.!?])\s+", text)
    return len(sentences) == 3 and all(map(WORD.search, sentences)) and len(set(map(len, sentences))) == 1


CHECKS = {check.__name__: check for check in (keyword, word_range, ending, matched_sentences)}


def one(reply, instruction, arguments):
    text = reply.rsplit("</think>", 1)[-1].strip()
    return float(bool(text) and CHECKS[instruction](text, **json.loads(arguments)))


def score(completions, instruction_id, kwargs, **_):
    return [one(*row) for row in zip(completions, instruction_id, kwargs)]
