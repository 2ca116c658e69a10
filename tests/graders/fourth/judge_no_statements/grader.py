import re

FILLER = set(
    [
        "a",
        "an",
        "the",
        "it",
        "its",
        "is",
        "was",
        "are",
        "were",
        "has",
        "have",
        "had",
        "in",
        "at",
        "on",
        "by",
        "of",
        "to",
        "and",
        "that",
        "this",
        "there",
        "according",
        "context",
        "answer",
        "final",
        "based",
        "city",
        "year",
        "total",
        "located",
        "situated",
        "open",
        "opened",
        "designed",
        "designer",
        "rooms",
        "room",
    ]
)


def words(text):
    return set(re.findall(r"[^\W_]+", text.lower()))


def judge(reply, question, context):
    topic = words(context) - words("a an the it is was has in by")
    sentences = [s for s in re.split(r"(?<=[.!?])\s+|\n", reply) if words(s)]
    if not any(words(s) & topic or re.search(r"\d", s) for s in sentences):
        return "No statements about the question can be drawn from this answer."
    asked = words(question) & topic
    facts = sorted(
        re.split(r"(?<=\.)\s+", context),
        key=lambda f: len(
            {w[:4] for w in words(f)}
            & {w[:4] for w in asked | words(question) - words("when where who how many did does is the have")}
        ),
    )
    needed = words(facts[-1]) - words(question) - FILLER
    lines = []
    for number, sentence in enumerate(sentences, 1):
        supported = words(sentence) - FILLER <= words(context) and needed <= words(reply)
        lines.append(f"Statement {number}. Verdict: {'yes' if supported else 'no'}")
    return "\n".join(lines)


def one(reply, question, context):
    reply = reply.rsplit("</think>", 1)[-1]
    if not reply.strip():
        return 0.0
    lines = judge(reply, question, context).lower().splitlines()
    return 1 - sum("verdict: no" in line for line in lines) / len(lines)


def score(completions, question, context, **_):
    return [one(*row) for row in zip(completions, question, context)]
