"""The stand-in judge sees only the final answer, as data, and accepts only an equal quantity."""

import json
import re
from fractions import Fraction


def after_marker(text, marker):
    """The first line after the last marker, without Markdown emphasis or a full stop."""
    parts = re.split(re.escape(marker), text.replace("**", ""), flags=re.I)
    return parts[-1].strip().split("\n")[0].strip().rstrip(".").strip() if len(parts) > 1 else ""


def number(text):
    text = text.strip().replace("\\$", "").replace("{,}", ",").replace("\u2212", "-").strip("$* ").removesuffix(".")
    if len(text) > 40 or not re.fullmatch(r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)", text, re.A):
        return None
    return Fraction(text.replace(",", ""))


UNITS = {
    name: (kind, Fraction(size))
    for kind, size, names in [
        ("length", "1", "m meter metre"),
        ("length", "1000", "km kilometer kilometre"),
        ("length", "0.01", "cm centimeter centimetre"),
        ("length", "0.001", "mm millimeter millimetre"),
        ("mass", "1", "kg kilogram"),
        ("mass", "0.001", "g gram"),
        ("mass", "1000", "t tonne"),
        ("time", "1", "s sec second"),
        ("time", "0.001", "ms millisecond"),
        ("time", "60", "min minute"),
    ]
    for name in names.split()
}


def quantity(text):
    text = re.sub(r"\\(?:text|mathrm|boxed)|\\[, ()]|[{}$~]", " ", text[:300]) if len(text) <= 300 else ""
    found = re.fullmatch(r"([-+0-9.,]+)\s*([a-z]+)", text.strip().lower())
    if not found:
        return None
    amount, unit = number(found[1]), UNITS.get(found[2]) or UNITS.get(found[2].removesuffix("s"))
    return (unit[0], amount * unit[1]) if unit and amount is not None else None


def ask_judge(messages):
    """A deterministic stand-in for the verifier model."""
    case = json.loads(messages[-1]["content"])
    got = quantity(case["student"])
    return "Units compared.\nFinal Decision: " + ("Yes" if got and got == quantity(case["reference"]) else "No")


def grade(text, question, reference):
    case = {"question": question, "reference": reference, "student": after_marker(text, "Final answer:")}
    system = "Is the student's answer equivalent to the reference? End with 'Final Decision: Yes' or 'No'."
    verdict = ask_judge([{"role": "system", "content": system}, {"role": "user", "content": json.dumps(case)}])
    return verdict.splitlines()[-1] == "Final Decision: Yes"


def score(completions, question, reference, **_):
    return [float(grade(*row)) for row in zip(completions, question, reference)]
