import json
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
from collections import Counter

RUNNER = """
import json, sqlite3, sys
job = json.load(sys.stdin)
reads = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
results = []
for script in job["scripts"]:
    db = sqlite3.connect(":memory:")
    db.executescript(script)
    db.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in reads else sqlite3.SQLITE_DENY)
    cursor = db.execute(job["sql"])
    if cursor.description is None:
        sys.exit(1)
    results.append(cursor.fetchmany(1000))
print(json.dumps(results))
"""


def run(source, stdin):
    """Standard output of the program, or None where it fails. Expected values never reach the child."""
    with tempfile.TemporaryDirectory() as folder:
        with open(os.path.join(folder, "main.py"), "w", encoding="utf-8", errors="replace") as file:
            file.write(source)
        with tempfile.TemporaryFile() as out:
            try:
                done = subprocess.run(
                    [sys.executable, "-I", "main.py"],
                    input=stdin.encode(),
                    stdout=out,
                    stderr=subprocess.DEVNULL,
                    cwd=folder,
                    timeout=5,
                    start_new_session=True,
                )
            except subprocess.TimeoutExpired:
                return None
            out.seek(0)
            return out.read(1 << 20).decode(errors="replace") if done.returncode == 0 else None


def gold_rows(script, sql):
    db = sqlite3.connect(":memory:")
    try:
        db.executescript(script)
        return Counter(db.execute(sql))
    finally:
        db.close()


def one(text, schema, fixtures, gold):
    blocks = re.findall(r"```sql(?:ite)?\s(.*?)```", text, re.S | re.I)
    if not blocks:
        return 0.0
    scripts = [schema + rows for rows in fixtures]
    try:
        results = json.loads(run(RUNNER, json.dumps({"scripts": scripts, "sql": blocks[-1].strip()})) or "")
    except ValueError:
        return 0.0
    same = [Counter(map(tuple, rows)) for rows in results] == [gold_rows(script, gold) for script in scripts]
    return 1.0 if same else 0.1


def score(completions, schema, fixtures, query, **_):
    return [one(*row) for row in zip(completions, schema, fixtures, query)]
