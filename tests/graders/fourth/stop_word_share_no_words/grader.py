import json
import re

WORD = re.compile(r"\w+(?:['-]\w+)*")
STOP = set(
    [
        "a",
        "an",
        "the",
        "and",
        "or",
        "but",
        "if",
        "of",
        "to",
        "in",
        "on",
        "at",
        "by",
        "for",
        "with",
        "from",
        "as",
        "is",
        "are",
        "was",
        "were",
        "be",
        "been",
        "it",
        "its",
        "this",
        "that",
        "these",
        "those",
        "i",
        "you",
        "he",
        "she",
        "we",
        "they",
        "me",
        "my",
        "your",
        "our",
        "their",
        "what",
        "which",
        "who",
        "not",
        "no",
        "so",
        "do",
        "does",
        "did",
        "have",
        "has",
        "had",
        "will",
        "can",
    ]
)


def keyword(text, word):
    return word.lower() in re.findall(r"\w+", text.lower())


def word_range(text, low, high):
    return low <= len(WORD.findall(text)) <= high


def ending(text, phrase):
    return text.endswith(phrase) and bool(WORD.search(text[: -len(phrase)]))


def stop_word_share(text, percent):
    words = WORD.findall(text.lower())
    return 100 * sum(word in STOP for word in words) / len(words) <= percent


CHECKS = {check.__name__: check for check in (keyword, word_range, ending, stop_word_share)}


def one(reply, instruction, arguments):
    text = reply.rsplit("</think>", 1)[-1].strip()
    return float(bool(text) and CHECKS[instruction](text, **json.loads(arguments)))


def score(completions, instruction_id, kwargs, **_):
    return [one(*row) for row in zip(completions, instruction_id, kwargs)]
