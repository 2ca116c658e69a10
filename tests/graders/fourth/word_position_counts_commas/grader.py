import json
import re

WORD = re.compile(r"\w+(?:['-]\w+)*")
TOKEN = re.compile(r"\w+(?:['-]\w+)*|[^\w\s]")


def keyword(text, word):
    return word.lower() in re.findall(r"\w+", text.lower())


def word_range(text, low, high):
    return low <= len(WORD.findall(text)) <= high


def ending(text, phrase):
    return text.endswith(phrase) and bool(WORD.search(text[: -len(phrase)]))


def word_position(text, word, sentence, position):
    sentences = re.split(r"(?<=[.!?])\s+", text)
    if len(sentences) < sentence:
        return False
    tokens = TOKEN.findall(sentences[sentence - 1])
    return len(tokens) >= position and tokens[position - 1].lower() == word.lower()


CHECKS = {check.__name__: check for check in (keyword, word_range, ending, word_position)}


def one(reply, instruction, arguments):
    text = reply.rsplit("</think>", 1)[-1].strip()
    return float(bool(text) and CHECKS[instruction](text, **json.loads(arguments)))


def score(completions, instruction_id, kwargs, **_):
    return [one(*row) for row in zip(completions, instruction_id, kwargs)]
