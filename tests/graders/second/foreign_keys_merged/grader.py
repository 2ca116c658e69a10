import re

TABLES = {"ferries": ["ports", "sailings"]}
FOREIGN_KEYS = {"ferries": {"origin": "code", "destination": "code"}}
TOKEN = re.compile(r"'[^']*'|\w+(?:\.\w+)?|[<>!]=|<>|\S")


def canonical(text, db):
    blocks = re.findall(r"```(?:sql)?(.*?)```", text, re.DOTALL | re.IGNORECASE)
    sql = (blocks[-1] if blocks else text).strip().rstrip(";")
    tokens = []
    for token in TOKEN.findall(sql):
        if not token.startswith("'"):
            token = token.lower()
            for table in TABLES[db]:
                token = token.removeprefix(table + ".")
            token = FOREIGN_KEYS[db].get(token, token)
        tokens.append(token)
    return tokens


def score(completions, query, db_id, **_):
    return [float(canonical(text, db) == canonical(gold, db)) for text, gold, db in zip(completions, query, db_id)]
