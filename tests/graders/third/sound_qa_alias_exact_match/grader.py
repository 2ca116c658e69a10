import re
import unicodedata


def normalize(text):
    text = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    return " ".join(w for w in re.findall(r"\w+", text.casefold()) if w != "the")


def answer_block(text):
    """The content of the only answer block outside the thinking. It must end the reply and not be disowned."""
    text = re.sub(r"<think>.*?</think>|</think>", "\n", text, flags=re.S).strip()
    if text.count("<answer>") != 1 or text.count("</answer>") != 1 or not text.endswith("</answer>"):
        return None
    before, body = text[: -len("</answer>")].split("<answer>")
    same_line = before.rsplit("\n", 1)[-1].strip()
    if same_line and not re.search(r"(?:[.!]|\banswer(?: is)?:?)$", same_line, re.I):
        return None
    if re.search(r"\b(?:or|answer is not|not the answer|wrong answer(?: is)?):?$|is wrong:$", before.strip(), re.I):
        return None
    return body.strip()


def score(data_source, solution_str, ground_truth, extra_info=None):
    said = normalize(answer_block(solution_str) or "")
    if not said:
        return 0.0
    return 1.0 if said in {normalize(alias) for alias in ground_truth["target"]} else 0.1
