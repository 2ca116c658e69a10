import re
from datetime import date, datetime

FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%d %B %Y", "%B %d, %Y")
LAYOUT = re.compile(r"(<reasoning>.*</reasoning>)?\s*<answer>([^<>]*)</answer>", re.S)


def parse(text):
    for form in FORMATS:
        try:
            return datetime.strptime(text.strip().strip("*."), form).date()
        except ValueError:
            continue
    return None


def one(text, gold):
    found = LAYOUT.fullmatch(text.strip())
    if not found or text.count("</reasoning>") > 1:
        return 0.0
    day = parse(found[2])
    return round(0.8 * (day == date.fromisoformat(gold)) + 0.2 * bool(found[1] and day), 2)


def score(completions, target, **_):
    return [one(c, gold) for c, gold in zip(completions, target)]
