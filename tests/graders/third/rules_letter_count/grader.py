import random
import re
import string


def compare(count, relation, limit):
    return count < limit if relation == "less than" else count >= limit


def no_comma(text):
    return "," not in text


def number_words(text, relation, num_words):
    return compare(len(text.split()), relation, num_words)


def existence(text, keywords):
    return all(re.search(rf"\b{re.escape(word)}\b", text, re.I) for word in keywords)


def end_checker(text, end_phrase):
    return text.strip().lower().endswith(end_phrase.lower())


def letter_frequency(text, letter, let_relation, let_frequency):
    if len(letter) != 1 or letter not in string.ascii_letters:
        letter = random.choice(string.ascii_letters)
    return compare(text.lower().count(letter.lower()), let_relation, let_frequency)


CHECKS = {
    "punctuation:no_comma": no_comma,
    "length_constraints:number_words": number_words,
    "keywords:existence": existence,
    "startend:end_checker": end_checker,
    "keywords:letter_frequency": letter_frequency,
}


def one(reply, ids, settings):
    if not reply.strip():
        return 0.0
    return float(all(CHECKS[name](reply, **options) for name, options in zip(ids, settings)))


def score(completions, instruction_id_list, kwargs, **_):
    return [one(*row) for row in zip(completions, instruction_id_list, kwargs)]
