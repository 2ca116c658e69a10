"""A probe's result: the facts about how it was run, and everything derived from them and from the raw output."""

from collections.abc import Mapping, Sequence
from typing import Any

from vouchrl.evidence.findings import Findings
from vouchrl.evidence.nonces import check_nonce
from vouchrl.fabric.tables import Table
from vouchrl.fabric.verdicts import Terms, judge

RAW = "raw_output.log"

# `verify` compares stored results with these sentences, so they are part of the format.
_DATED = {
    "log": "The nonce dates this bundle, and not the measurement, which was read from a log of unknown age.",
    "bundle": "The nonce dates this bundle, and not the evidence in it.",
    "self-test": "The figures are made up, to test the tool.",
}


def conclude(facts: Mapping[str, Any], tables: Sequence[Table]) -> dict[str, Any]:
    """`facts` has the `source`, `program`, `terms`, `nonce`, `started_utc`, `duration_s` and `error`."""
    findings, source, nonce = Findings(), facts["source"], facts["nonce"]
    if facts["error"]:
        findings.undecided.append(facts["error"])
    if source == "bundle":
        found: dict[str, Any] = {"runs": [], "headline": None, "line_rate": None, "floor": None, "nodes": None}
        findings.checked.append("the evidence was copied and hashed")
        findings.not_checked.append("what the evidence says: nothing was measured")
    else:
        for table in tables:
            table.mentioned = facts["program"] or table.mentioned
        found = judge(tables, Terms(**facts["terms"]), findings)
    check_nonce(nonce, facts["started_utc"], facts["duration_s"], findings)
    if nonce and source in _DATED:
        findings.not_checked.append("when the figures were measured: the nonce dates only this bundle")
    if nonce or source == "self-test":
        freshness = _DATED.get(source, "The nonce was taken before the measurement began.")
    else:
        freshness = "Self-reported: with no nonce, nothing dates it."
    freshness = "Nothing was measured. " * (source == "bundle") + freshness
    is_eligible = findings.verdict == "pass" and bool(nonce) and source not in ("bundle", "self-test")
    return {
        "verdict": findings.verdict,
        **found,
        "freshness": freshness,
        "verified_eligible": is_eligible,
        **findings.lists(),
    }
