"""It pays only when every rule that the prompt states is kept."""

import re


def bullets(text, num_bullets):
    items = [tuple(line.lower().split()[1:]) for line in text.splitlines() if line.lstrip().startswith("* ")]
    return len(items) == len(set(items)) == num_bullets and all(len(item) >= 3 for item in items)


CHECKS = {
    "keywords:existence": lambda text, keywords: all(re.search(rf"\b{re.escape(k)}\b", text, re.I) for k in keywords),
    "detectable_format:number_bullets": bullets,
    "punctuation:no_comma": lambda text: "," not in text,
    "length_constraints:max_words": lambda text, max_words: sum(w != "*" for w in text.split()) <= max_words,
    "startend:end_checker": lambda text, end_phrase: text.rstrip().endswith(end_phrase),
}


def grade(text, ids, arguments):
    # Arrow fills the keys that a rule lacks with None.
    return all(
        CHECKS[name](text, **{k: v for k, v in args.items() if v is not None}) for name, args in zip(ids, arguments)
    )


def score(completions, instruction_id_list, kwargs, **_):
    return [float(grade(*row)) for row in zip(completions, instruction_id_list, kwargs)]
