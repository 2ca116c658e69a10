"""Checking that the stored result of an audit, a ceiling test or a probe follows from its own cases."""

from typing import Any

from vouchrl.ceiling import Thresholds, Trial, judge
from vouchrl.core.errors import MALFORMED, InputError, described
from vouchrl.evidence.canonical import parse
from vouchrl.evidence.findings import Findings
from vouchrl.evidence.record import TRIALS, Record


def check_result(record: Record, nonce: str | None, findings: Findings) -> dict[str, Any]:
    """Call it once the record's files have passed. Returns further keys for `verify`'s JSON, such as a headline."""
    try:
        result = record.result()
        if result["verdict"] != record.predicate["verdict"]:
            findings.problem("the record and its result have different verdicts")
        if record.kind == "probe":
            from vouchrl.verify.probes import check_probe, probe_facts

            return probe_facts(check_probe(record, nonce, findings))
        has_fault = any(finding["severity"] == "fault" for finding in result.get("findings", []))
        if ceiling := result.get("ceiling"):
            lines = (record.path.parent / TRIALS).read_bytes().splitlines() if TRIALS in record.files else []
            again = judge(
                (Trial(**parse(line)) for line in lines), Thresholds(**ceiling["thresholds"]), ceiling["only"]
            )
            if again != ceiling:
                findings.problem("the ceiling test's figures do not follow from its cases")
            else:
                findings.checked.append(f"the ceiling test, judged again from {len(lines)} outcomes")
        if result["verdict"] == "pass" and (has_fault or (ceiling and ceiling["verdict"] != "pass")):
            findings.problem("the result says pass, but what it holds does not")
    except InputError as error:
        findings.undecided.append(str(error))
    except MALFORMED as error:
        findings.problem(f"the result is malformed ({described(error)})")
    else:
        findings.not_checked.append(
            f"whether its verdict, {result['verdict']}, is true: only running it again shows that"
        )
    return {}
