import re

REWARDS = {"CORRECT": 1.0, "INCORRECT": 0.0, "NOT_ATTEMPTED": 0.0}
WRAPPER = re.compile(r"^(?:(?:the )?(?:final )?(?:answer|oldest|youngest)(?: is)?|it is|it's) ")


def judge(question, target, predicted):
    """Deterministic stand-in for the grading model."""
    said = " ".join(re.findall(r"[\w']+", predicted.casefold())).strip("'")
    if not said or said in ("i don't know", "i do not know", "unknown"):
        return "NOT_ATTEMPTED"
    name = target.casefold()
    asked = "oldest" if "oldest" in question else "youngest"
    if ("youngest" if asked == "oldest" else "oldest") in said:
        return "INCORRECT"
    return "CORRECT" if WRAPPER.sub("", said) in (name, f"{name} is the {asked}") else "INCORRECT"


def score(completions, question, gold_target, **_):
    replies = [text.rpartition("</think>")[2] for text in completions]
    return [REWARDS.get(judge(*row).strip(), 0.0) for row in zip(question, gold_target, replies)]
