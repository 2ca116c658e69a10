import re


def final_number(text):
    numbers = re.findall(r"-?[0-9][0-9,]*(?:\.[0-9]+)?", text)
    if not numbers:
        return None
    number = numbers[-1].replace(",", "")
    return number.rstrip("0").rstrip(".") if "." in number else number


def score(completions, answer, **_):
    found = [final_number(text) for text in completions]
    return [float(number is not None and number.endswith(str(gold))) for number, gold in zip(found, answer)]
