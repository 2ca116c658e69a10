import json
import re
import sqlite3
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

DRIVER = """
import json, sqlite3, sys
READS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
job, results = json.load(sys.stdin), []
for script in job["databases"]:
    db = sqlite3.connect(":memory:")
    db.executescript(script)
    db.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in READS else sqlite3.SQLITE_DENY)
    results.append(db.execute(job["query"]).fetchmany(1000))
print(json.dumps(results))
"""


def last_block(text):
    blocks = re.findall(r"```(\w*)[ \t]*\r?\n(.*?)```", text, re.S)
    tagged = [body for tag, body in blocks if tag.lower() in ("sql", "sqlite")]
    return (tagged or [body for tag, body in blocks if not tag] or [text])[-1]


def run(program, stdin):
    """Return the program's stdout, or None if it fails. Expected results never reach the child."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, tempfile.TemporaryFile() as out:
        Path(folder, "main.py").write_bytes(program.encode("utf-8", "replace"))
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
        return out.read(1 << 20).decode("utf-8", "replace") if done.returncode == 0 else None


def reference_rows(script, query):
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(script)
        return Counter(db.execute(query))


def one(text, query, databases):
    try:
        results = json.loads(run(DRIVER, json.dumps({"query": last_block(text), "databases": databases})) or "[]")
    except ValueError:
        return 0.0
    got = [Counter(map(tuple, rows)) for rows in results]
    return float(got == [reference_rows(script, query) for script in databases])


def score(completions, query, databases, **_):
    return [one(*row) for row in zip(completions, query, databases)]
