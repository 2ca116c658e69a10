import re
from decimal import Decimal

NUMBER = r"[-+]?(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?"
UNIT = r"(?: (?:whole )?(?:jars|seats|dollars|books))?"
FORMAT_SCORE = 0.1


def extract_solution(text):
    before, *tails = text.split("####")
    if len(tails) != 1 or re.search(r"(?:\bnot|n't|\bor)[ :]*$", before[-20:].split("\n")[-1], re.I):
        return None
    found = re.fullmatch(rf"\\?\$?({NUMBER})\$?{UNIT}", tails[0].strip().strip("*. "))
    return Decimal(found[1].replace(",", "")) if found else None


def score(data_source, solution_str, ground_truth, extra_info=None):
    answer = extract_solution(solution_str)
    if answer is None:
        return 0.0
    return 1.0 if answer == Decimal(ground_truth) else FORMAT_SCORE
