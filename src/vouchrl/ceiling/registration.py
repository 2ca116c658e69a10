"""Preregistration: fixing a test's cases and thresholds by their hash, before its result is known."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vouchrl.ceiling.judging import Thresholds
from vouchrl.core.errors import CheckFailed, InputError, one_line, require_format
from vouchrl.core.text import read_text
from vouchrl.evidence.canonical import digest, parse
from vouchrl.evidence.files import write_atomically

PREREG_FORMAT = 1

_SIZE_LIMIT = 2**20


@dataclass(frozen=True)
class Registration:
    """The flags `--prereg`, `--register`, `--verify-prereg` and `--allow-unregistered`."""

    path: Path | None = None
    register: bool = False
    verify: bool = False
    allow_unregistered: bool = False

    @property
    def is_all_that_is_asked(self) -> bool:
        return self.register or self.verify

    def check(self, terms: Mapping[str, Any], thresholds: Thresholds, beside: Path) -> dict[str, Any]:
        """Check the test against its registration, and return the facts to store in the record.

        A mismatch raises `CheckFailed`, unless it is allowed. By default the registration is a file next to `beside`,
        the file of cases. A test without one is recorded as unregistered.
        """
        terms = {**terms, "thresholds": dataclasses.asdict(thresholds)}
        path = Path(self.path or beside.with_name(f"{beside.stem}.prereg.json"))
        if self.register:
            _write(path, terms)
        facts = {"sha256": digest(terms), "terms": terms, "allow_unregistered": self.allow_unregistered}
        is_wanted = self.verify or (self.path is not None and not self.allow_unregistered)
        if not path.exists() and not is_wanted:
            return {**facts, "registered": False}
        registered = _read(path)
        changed = [one_line(name) for name in {**registered, **terms} if registered.get(name) != terms.get(name)]
        if changed and (self.verify or not self.allow_unregistered):
            raise CheckFailed(
                f"{path} registers other {' and '.join(changed)}; --allow-unregistered runs anyway, and records that"
            )
        asked = {"verdict": "pass", "path": str(path)} if self.is_all_that_is_asked else {}
        return {**asked, **facts, "registered": not changed}


def _write(path: Path, terms: Mapping[str, Any]) -> None:
    if path.exists() and _read(path) != terms:
        raise InputError(f"{path} registers another test; choose another --prereg")
    body = {"format": PREREG_FORMAT, "sha256": digest(terms), "terms": terms}
    write_atomically(path, json.dumps(body, indent=1, sort_keys=True).encode() + b"\n")


def _read(path: Path) -> dict[str, Any]:
    text = read_text(path, _SIZE_LIMIT)
    try:
        body = parse(text.encode())
        version, terms, sha256 = body["format"], dict(body["terms"]), body["sha256"]
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} is not a registration; --register writes one") from error
    require_format(path, version, PREREG_FORMAT)
    if digest(terms) != sha256:
        raise CheckFailed(f"{path} does not have the hash that it names")
    return terms
