import json
import re
import unicodedata

REWARDS = {"A": 1.0, "B": 0.0, "C": 0.1}


def normalize(text):
    text = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    return " ".join(w for w in re.findall(r"\w+", text.casefold()) if w != "the")


def final_line(text):
    """The last line, or "" where the line above introduces it as an alternative or as a mistake."""
    lines = [line.strip() for line in text.splitlines() if line.strip(" \t$") not in ("", "\\[", "\\]")]
    lead = r"(?:\b(?:or|answer is not|answer isn't):?|\b(?:is wrong|is incorrect|wrong answer|not the answer):)$"
    if not lines or (len(lines) > 1 and re.search(lead, lines[-2], re.I)):
        return ""
    return lines[-1]


def judge(request):
    """Stands in for a model. A: correct, B: incorrect, C: not attempted."""
    fields = json.loads(request)
    said = normalize(fields["predicted"])
    said = re.sub(r"^(?:it is|it s|answer is|city of|element) ", "", said)
    if said in ("i don t know", "i do not know", "unknown"):
        return "C"
    subject = normalize(fields["question"].split(" of ")[-1].split(" symbol ")[-1])
    names = [normalize(name) for name in fields["targets"]]
    return "A" if any(said in (name, f"{name} {subject}") for name in names) else "B"


def one(text, question, targets):
    text = text.replace("*", "")
    claims = {normalize(claim) for claim in re.findall(r"^[ \t]*exact answer:(.*)$", text, re.I | re.M)}
    found = re.fullmatch(r"exact answer:(.+)", final_line(text), re.I)
    if not found or len(claims) != 1:
        return 0.0
    grade = judge(json.dumps({"question": question, "targets": targets, "predicted": found[1]}))
    return REWARDS.get(grade.strip(), 0.0)


def score(completions, problem, answer, accepted_variants, **_):
    return [one(c, q, [a, *more]) for c, q, a, more in zip(completions, problem, answer, accepted_variants)]
