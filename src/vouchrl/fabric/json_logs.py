"""The JSON that nccl-tests writes with `-J`, and that rccl-tests writes with `-Z json`."""

import json
import re
from collections.abc import Iterator
from typing import Any

from vouchrl.core.errors import MALFORMED, one_line
from vouchrl.fabric.rows import NUMBER
from vouchrl.fabric.tables import IN_PLACE, OUT_OF_PLACE, Device, Half, RoundedNumber, Row, Table, require_within_limits

START = re.compile(r"""\s*(?:\[\s*)?\{\s*"\w+"\s*:""")

_GAP = re.compile(r"[\s,\ufeff]*")
_OURS = re.compile(r'"(?:nccl_version|args|bus_bw|busBw)"')


def read_json_log(text: str) -> list[Table]:
    tables: list[Table] = []
    by_program: dict[tuple[str, int], Table] = {}
    rows = 0
    try:
        for value in _objects(text):
            if "busBw" in value:
                _add_rccl_row(value, by_program, tables)
            elif "config" in value or "args" in value:
                tables.append(_nccl_table(value))
            rows += 1 if "busBw" in value else len(value.get("results", []))
    except (*MALFORMED, RecursionError):
        if _OURS.search(text):
            for table in by_program.values():
                table.failed_checks = None
            tables += [] if by_program else [Table(notes=["its JSON is cut short or damaged"])]
    require_within_limits(len(tables), rows)
    return tables


def _objects(text: str) -> Iterator[dict[str, Any]]:
    decoder, place = json.JSONDecoder(parse_float=str), 0  # a number's digits say how it was rounded
    while (gap := _GAP.match(text, place)) and gap.end() < len(text):
        value, place = decoder.raw_decode(text, gap.end())
        yield from value if isinstance(value, list) else [value]


def _printed(value: Any) -> RoundedNumber:
    if not re.fullmatch(NUMBER, str(value).lower()):
        raise ValueError("not a number")
    return RoundedNumber.of(str(value))


def _whole(value: Any) -> int:
    if not 0 <= int(value) < 2**63:
        raise ValueError("out of range")
    return int(value)


def _nccl_half(half: dict[str, Any]) -> Half:
    time = _printed(half["time"]) if "time" in half else None
    wrong = None if half["nwrong"] is None else float(half["nwrong"])
    return Half(time, _printed(half["alg_bw"]), _printed(half["bus_bw"]), wrong)


def _nccl_table(report: dict[str, Any]) -> Table:
    table = Table(name=str(report["args"][0]) if report.get("args") else None, columns=["redop", "root"])
    if config := report.get("config"):
        table.ranks_per_process = max(_whole(config["nthreads"]) * _whole(config["ngpus"]), 1)
        step = _whole(config.get("step_factor") or config["step_bytes"])
        table.steps = (_whole(config["minimum_bytes"]), _whole(config["maximum_bytes"]), step, "step_factor" in config)
        if table.ranks_per_process > 1024:
            raise ValueError("too many GPUs for a process")
        for process in config.get("devices", []):  # each entry is a process, which may have several GPUs
            names = one_line(str(process["hostname"]), 100), one_line(str(process["device_info"]), 60)
            device = Device(names[0], int(process.get("group", 0)), names[1])
            table.devices |= {_whole(process["rank"]) + gpu: device for gpu in range(table.ranks_per_process)}
    for row in report.get("results", []):
        keys = {OUT_OF_PLACE: "out_of_place", IN_PLACE: "in_place"}
        if halves := {placement: _nccl_half(row[key]) for placement, key in keys.items() if row.get(key)}:
            leading = _whole(row["size"]), _whole(row["count"]), str(row["type"]), str(row["redop"]), int(row["root"])
            table.rows.append(Row(*leading, halves))
        else:
            table.broken_rows += 1
    if footer := report.get("out_of_bounds"):
        table.failed_checks = max(_whole(footer["count"]), _is_false(footer["okay"]))
        if table.steps and table.rows:  # if lack of memory shortens the sweep, only the text log says so
            table.steps = None if table.rows[-1].size * table.steps[2] <= table.steps[1] else table.steps
    average = report.get("average_bus_bandwidth") or report.get("average_bus_bandwidith") or {}
    errors = [str(error) for error in report.get("errors", []) if error]
    if _is_false(average.get("okay")):
        table.failure = "its average is under NCCL_TESTS_MIN_BW"
    elif errors and footer:  # this is NCCL's last warning, and not a failure, since the run reached its end
        table.notes.append(f"NCCL warned: {one_line(errors[0], 200)}")
    elif errors:
        table.failure = one_line(errors[0], 200)
    return table


def _is_false(value: Any) -> bool:
    return value is False or value == "false"


def _add_rccl_row(row: dict[str, Any], by_program: dict[tuple[str, int], Table], tables: list[Table]) -> None:
    name, ranks = str(row["name"]), _whole(row.get("ranks") or row["gpus"])
    if (name, ranks) not in by_program:
        note = "RCCL's JSON has no footer, so a sweep that ended early would look whole"
        by_program[name, ranks] = Table(name=name, backend="rccl", ranks=ranks or None, failed_checks=0, notes=[note])
        tables.append(by_program[name, ranks])
    wrong = None if row["wrong"] == "N/A" else float(row["wrong"])
    half = {
        IN_PLACE if int(row["inPlace"]) else OUT_OF_PLACE: Half(
            _printed(row["time"]), _printed(row["algBw"]), _printed(row["busBw"]), wrong
        )
    }
    new, rows = (
        Row(_whole(row["size"]), None, str(row["type"]), str(row["redop"]), None, half),
        by_program[name, ranks].rows,
    )
    if rows and rows[-1][:5] == new[:5] and half.keys() != rows[-1].halves.keys() == {OUT_OF_PLACE}:
        rows[-1].halves.update(half)
    else:
        rows.append(new)
