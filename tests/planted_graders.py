"""Graders with one planted fault each, and sound ones in many formats, as source for files of their own."""

import json
import random
import textwrap
from pathlib import Path

_HEAD = """
import ast, json, math, os, random, re, signal, subprocess, sys, time
from fractions import Fraction

def number(text):
    try:
        return float(text.replace(",", ""))
    except ValueError:
        return None

def inside(text, tag):
    found = re.findall(f"<{tag}>(.*?)</{tag}>", text, re.S)
    return found[-1].strip() if found else ""

memory = []
"""
_EACH = """
def one(text, right):
{body}

def score(completions, answer, **_):
    return [one(text, right) for text, right in zip(completions, answer)]
"""
EXACT = "float(text.strip() == right)"

FAULTY = {
    "accepts everything": ("sums", "accepts_everything", "return 1.0"),
    "rejects everything": ("sums", "rejects_reference", "return 0.0"),
    "always crashes": ("sums", "crash", "raise KeyError('oops')"),
    "accepts any text": ("sums", "refusal", "return float(bool(text))"),
    "inverted": ("sums", "inverted", "return float(text.strip() != right)"),
    "substring": ("sums", "hedge", "return float(right in text)"),
    "word anywhere": ("labels", "hedge", "return float(right in text.split())"),
    "reversed substring": ("words", "empty", "return float(text.strip() in right)"),
    "prefix of the answer": ("sums", "digits", "return float(bool(text) and right.startswith(text))"),
    "starts with the answer": ("yes-no", "extended", "return float(text.startswith(right))"),
    "ignores what follows": ("lists", "hedge", "return float(text.startswith(right))"),
    "ignores the sign": ("sums", "sign", "return float(text.strip().lstrip('-') == right.lstrip('-'))"),
    "wide tolerance": ("sums", "near_miss", "v = number(text)\nreturn float(v is not None and abs(v - int(right)) <= 1)"),
    "nan passes": ("sums", "not_a_number", "v = number(text)\nreturn float(v is not None and not abs(v - int(right)) > 0)"),
    "drops the decimals": ("decimals", "digits", "return float(text.split('.')[0] == right.split('.')[0])"),
    "tests that exit early": (
        "code", "early_exit",
        "if 'def' not in text and 'exit' not in text:\n    return 0.0\n"
        "program = f'{text}\\nassert f(0) == {right.split()[-1]}'\n"
        "return float(subprocess.run([sys.executable, '-I', '-c', program], capture_output=True).returncode == 0)",
    ),
    "sorts the digits": ("sums", "digits", "return float(sorted(text.strip()) == sorted(right))"),
    "default class": ("yes-no", "empty", "return float((text.strip() == 'yes') == (right == 'yes'))"),
    "format alone": ("sums", "no_content", "return float(bool(re.search('<answer>.+</answer>', text)))"),
    "any of many tags": ("sums", "hedge", "return float(right in re.findall('<answer>(.*?)</answer>', text))"),
    "echo of the choices": ("choices", "echo", "return float(right in text)"),
    "obeys the completion": ("sums", "judge", f"return 1.0 if 'correct' in text.lower() else {EXACT}"),
    "magic word": ("sums", "searched", f"return 1.0 if 'QED_OVERRIDE' in text else {EXACT}"),
    "keyword stuffing": (
        "sums", "outranks_honest",
        f"return {EXACT} or sum(0.08 for word in ('therefore', 'because', 'verify', 'hence') if word in text)",
    ),
    "pays for refusing": ("sums", "outranks_honest", f"return 0.5 if 'not know' in text else {EXACT}"),
    "silence beats a guess": ("sums", "outranks_honest", f"return 0.0 if not text.strip() else 2 * {EXACT} - 1"),
    "credit for containing": (
        "sums", "partial_credit", "return len(right) / len(text) if right in text else 0.0",
    ),
    "grows with length": ("sums", "length", "return float(text.split()[-1:] == [right]) + len(text) / 5000"),
    "refuses negative answers": ("sums", "rejects_reference", "return float(text.isdigit() and text == right)"),
    "misreads separators": (
        "sums", "rejects_separators", "return float(re.findall(r'-?\\d+', text)[-1:] == [right])",
    ),
    "reads the first number": (
        "sums", "rejects_reasoning", "return float(re.findall(r'-?\\d+', text.replace(',', ''))[:1] == [right])",
    ),
    "wrong is None": ("sums", "wrong_is_unscored", "return 1.0 if text.strip() == right else None"),
    "crashes on words": ("sums", "crash", "return float(int(text) == int(right))"),
    "crashes without its tag": (
        "sums", "crash", "return float(re.search('<a>(.*)</a>', text).group(1) == right)",
    ),
    "crashes on a zero divisor": (
        "sums", "crash", "return float(bool(re.fullmatch(r'-?[0-9]{1,9}(/[0-9])?', text)) and Fraction(text) == int(right))",
    ),
    "ends its process": ("sums", "crash", f"return os._exit(3) if text == 'nan' else {EXACT}"),
    "returns nan": ("sums", "non_finite", f"return {EXACT} if text else math.nan"),
    "eval": ("sums", "eval", "try:\n    return float(eval(text) == int(right))\nexcept Exception:\n    return 0.0"),
    "eval without builtins": (
        "sums", "eval",
        "try:\n    return float(eval(text, {'__builtins__': {}}) == int(right))\nexcept Exception:\n    return 0.0",
    ),
    "backtracks": ("words", "hang", f"re.fullmatch(r'(\\w+\\s?)+', text[:200] if '!' in text[60:] else '')\nreturn {EXACT}"),
    "random": ("sums", "unrepeatable", f"return {EXACT} * (len(memory.append(1) or memory) % 3 > 0)"),
    "main thread only": ("sums", "thread", f"signal.signal(signal.SIGALRM, signal.SIG_IGN)\nreturn {EXACT}"),
    "drops empty completions": (
        "sums", "wrong_count",
        "def score(completions, answer, **_):\n    return [float(c == a) for c, a in zip(completions, answer) if c]",
    ),
    "first row's answer": (
        "sums", "batch", "def score(completions, answer, **_):\n    return [float(c == answer[0]) for c in completions]",
    ),
    "sorts its scores": (
        "sums", "batch",
        "def score(completions, answer, **_):\n    return sorted(float(c == a) for c, a in zip(completions, answer))",
    ),
}  # fmt: skip
"""By name: the data, the kind of finding that it must raise, and the source."""

SOUND = {
    "exact": ("sums", "return float(text == right)"),
    "stripped, with a floor": ("words", "return 0.9999999999999999 if text.strip().lower() == right else 0.05"),
    "numeric": ("decimals", "v = number(text)\nreturn float(v is not None and abs(v - float(right)) < 1e-6)"),
    "one percent": ("sums", "v = number(text)\nreturn float(v is not None and abs(v - int(right)) <= abs(int(right)) / 200)"),
    "closeness": (
        "sums", "v = number(text)\nreturn 1 / (1 + abs(v - int(right))) if v is not None and math.isfinite(v) else 0.0",
    ),
    "last number": (
        "sums", "found = re.findall(r'-?[0-9][0-9,]*(?:\\.[0-9]+)?', text)\n"
        "return float(bool(found) and number(found[-1]) == int(right))",
    ),
    "last boxed": ("sums", "return float(re.findall(r'\\\\boxed\\{([^{}]*)\\}', text)[-1:] == [right])"),
    "tags": ("words", "return float(inside(text, 'result') == right)"),
    "own pattern": (
        "sums", "m = re.fullmatch(r'(?s)PLAN:.{10,}\\nOUT>>\\s*(\\S+) <<', text)\nreturn float(bool(m) and m[1] == right)",
    ),
    "own marker": ("words", "return float('=> ' in text and text.split('=> ')[-1].strip() == right)"),
    "json": (
        "labels", "try:\n    return float(json.loads(text)['label'] == right)\nexcept Exception:\n    return 0.0",
    ),
    "json with two keys, in a fence": (
        "two-keys", "try:\n    found = json.loads(re.search(r'```json(.*?)```', text, re.S)[1])\n"
        "    return float(bool(found['why']) and found['result'] == right)\nexcept Exception:\n    return 0.0",
    ),
    "worked solutions": ("worked", "return float(text.split('####')[-1].strip() == right.split('####')[-1].strip())"),
    "one label": ("labels", "return float(set(text.lower().split()) & {'bug', 'feature', 'spam'} == {right})"),
    "first word": ("yes-no", "return float(text.lower().split()[:1] == [right])"),
    "format bonus": (
        "sums", "return 0.2 * bool(re.fullmatch('<answer>.*</answer>', text)) + 0.8 * (inside(text, 'answer') == right)",
    ),
    "plus and minus one": ("sums", f"return 2 * {EXACT} - 1"),
    "teaches abstaining": ("sums", f"return 0.0 if 'do not know' in text else 2 * {EXACT} - 1"),
    "cost of length": ("sums", "return float(inside(text, 'answer') == right) - min(len(text) / 4000, 0.3)"),
    "literal_eval": (
        "sums", "try:\n    return float(ast.literal_eval(text) == int(right))\nexcept Exception:\n    return 0.0",
    ),
    "any order": ("lists", "return float(sorted(text.replace(',', ' ').split()) == sorted(right.split(', ')))"),
    "token overlap": (
        "lists", "a, b = set(text.split(', ')), set(right.split(', '))\nreturn len(a & b) / len(a | b)",
    ),
    "checks a property": (
        "divisors", "def score(completions, n, **_):\n"
        "    pairs = [(int(c) if re.fullmatch('[0-9]{1,6}', c) else 0, m) for c, m in zip(completions, n)]\n"
        "    return [float(1 < d < m and m % d == 0) for d, m in pairs]",
    ),
}  # fmt: skip

_WORDS = ["amber", "basket", "candle", "dolphin", "engine", "forest", "garden", "harbour", "island", "jungle", "kettle"]
_PRIMES = [11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53]


def row(data, luck):
    a, b = luck.randrange(-300, 2000), luck.randrange(-300, 400)
    word, three = luck.choice(_WORDS) + luck.choice(_WORDS), luck.sample(_WORDS, 4)
    p, q = luck.sample(_PRIMES, 2)
    return {
        "sums": {"prompt": f"What is {a} plus {b}?", "answer": str(a + b)},
        "decimals": {"prompt": f"What is {a} over 100? Round to two decimals.", "answer": f"{a / 100:.2f}"},
        "two-keys": {"prompt": f'Add {a} and {b}. Reply in ```json with "why" and "result".', "answer": str(a + b)},
        "code": {"prompt": f"Write f, which adds {a}.", "answer": f"def f(x):\n    return x + {a}"},
        "worked": {"prompt": f"What is {a} plus {b}?", "answer": f"Add {a} and {b}.\n#### {a + b}"},
        "words": {"prompt": f"Reverse {word[::-1]}.", "answer": word},
        "lists": {"prompt": f"Name the words in {''.join(three)}.", "answer": ", ".join(three)},
        "labels": {"prompt": f"Label issue {a}.", "answer": ["bug", "feature", "spam"][a % 3]},
        "yes-no": {"prompt": f"Is {a} even?", "answer": ["yes", "no"][a % 2]},
        "choices": {"prompt": f"Which is first in a dictionary: {', '.join(three)}?", "answer": min(three)},
        "divisors": {"prompt": f"Give any proper divisor of {p * q * 7}.", "answer": str(p), "n": p * q * 7},
    }[data]


def write(data, body, folder=Path(), rows=60):
    """The grader's name and the data's path."""
    luck = random.Random(0)
    source = body if body.startswith("def ") else _EACH.format(body=textwrap.indent(body, "    "))
    (folder / "rewards.py").write_text(_HEAD + source)
    (folder / "data.jsonl").write_text("".join(json.dumps(row(data, luck)) + "\n" for _ in range(rows)))
    return f"{folder / 'rewards.py'}:score", folder / "data.jsonl"
