import re

RESULT = re.compile(r"result: *[~\u2248]? *([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?) *(.*)", re.I)
SPELLINGS = {
    "m/s": {"ms^-1", "meterspersecond", "metrespersecond"},
    "m/s^2": {"m/s\u00b2", "m/s2", "ms^-2", "meterspersecondsquared", "metrespersecondsquared"},
    "A": {"amp", "amps", "ampere", "amperes"},
    "J": {"joule", "joules"},
}


def one(text, value, unit):
    lines = [re.sub(r"[*`$]", "", line).strip() for line in text.strip().splitlines()]
    if not lines or len({line for line in lines if line.lower().startswith("result:")}) != 1:
        return 0.0
    found = RESULT.fullmatch(re.sub(r"(?<=[0-9]),(?=[0-9]{3}\b)", "", lines[-1]).removesuffix("."))
    if not found:
        return 0.0
    said = found[2].replace(" ", "")
    if said not in ("", unit) and said.lower() not in SPELLINGS[unit]:
        return 0.0
    return float(abs(float(found[1]) - value) <= 0.01 * abs(value))


def score(completions, value, unit, **_):
    return [one(*row) for row in zip(completions, value, unit)]
