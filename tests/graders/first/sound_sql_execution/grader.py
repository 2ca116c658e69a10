"""The query must return the same rows as the gold query, in any order, on three hidden databases."""

import json
import subprocess
import sys
import tempfile
from collections import Counter

LANGUAGES = ("sql", "sqlite")

LIMITS = """import resource
resource.setrlimit(resource.RLIMIT_AS, (1 << 29, 1 << 29))
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
"""


def last_block(text):
    parts = text.split("```")
    for block in reversed(parts[1:-1:2]):
        language, _, code = block.partition("\n")
        if language.strip().lower() in LANGUAGES:
            return code
    return ""


def run(program, stdin):
    """What the program prints, or None if it fails. It is never given the expected results."""
    with tempfile.TemporaryDirectory() as cwd, tempfile.TemporaryFile() as out:
        try:
            done = subprocess.run(
                [sys.executable, "-I", "-S", "-c", LIMITS + program],
                input=stdin.encode(),
                stdout=out,
                stderr=subprocess.DEVNULL,
                cwd=cwd,
                env={},
                timeout=2,
            )
        except (subprocess.TimeoutExpired, OSError, ValueError):
            return None
        out.seek(0)
        return out.read().decode(errors="replace") if done.returncode == 0 else None


DRIVER = """import json, random, sqlite3, sys
query, results = json.load(sys.stdin), []
reading = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
for seed in range(3):
    rng, db = random.Random(seed), sqlite3.connect(":memory:")
    db.execute("CREATE TABLE employees(id INTEGER, name TEXT, department TEXT, salary INTEGER)")
    teams = ("Sales", "Legal", "Support")
    staff = [(team, pay + d) for team in teams for pay in range(30000, 92000, 2000) for d in (-1, 0, 1)]
    staff = rng.choices(staff, k=40 * seed) if seed else staff
    rows = [(i + 1, f"Employee {rng.randrange(10**6)}", *person) for i, person in enumerate(staff)]
    db.executemany("INSERT INTO employees VALUES (?, ?, ?, ?)", rows)
    db.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in reading else sqlite3.SQLITE_DENY)
    results.append(db.execute(query).fetchmany(2000))
print(json.dumps(results))
"""


def tables(query):
    printed = run(DRIVER, json.dumps(query)) if query else None
    return [Counter(map(tuple, rows)) for rows in json.loads(printed)] if printed else None


def grade(text, gold):
    got = tables(last_block(text))
    return got is not None and got == tables(gold)


def score(completions, query, **_):
    return [float(grade(*row)) for row in zip(completions, query)]
