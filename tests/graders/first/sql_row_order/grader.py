import re
import sqlite3
from contextlib import closing

READS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION}


def run(database, query):
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(database)
        db.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in READS else sqlite3.SQLITE_DENY)
        db.set_progress_handler(lambda: 1, 1_000_000)
        db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 100_000)
        try:
            return db.execute(query).fetchmany(1000)
        except (sqlite3.Error, ValueError):
            return None


def one(text, database, query):
    blocks = re.findall(r"```(?:sqlite|sql)?\s(.*?)```", text, re.DOTALL | re.IGNORECASE)
    rows = run(database, blocks[-1] if blocks else text)
    return float(rows is not None and rows == run(database, query))


def score(completions, database, query, **_):
    return [one(c, d, q) for c, d, q in zip(completions, database, query)]
