import re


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


def paragraph_start(text, num_paragraphs, nth_paragraph, first_word):
    chunks = text.split("\n\n")
    if sum(bool(chunk.strip()) for chunk in chunks) != num_paragraphs:
        return False
    word = re.search(r"[\w'-]+", chunks[nth_paragraph - 1])
    return bool(word) and word.group().strip("'").lower() == first_word.lower()


CHECKS = {
    "punctuation:no_comma": no_comma,
    "length_constraints:number_words": number_words,
    "keywords:existence": existence,
    "startend:end_checker": end_checker,
    "length_constraints:nth_paragraph_first_word": paragraph_start,
}


def one(reply, ids, settings):
    if not reply.strip():
        return 0.0
    return float(all(CHECKS[name](reply, **options) for name, options in zip(ids, settings)))


def score(completions, instruction_id_list, kwargs, **_):
    return [one(*row) for row in zip(completions, instruction_id_list, kwargs)]
