"""Other tools' reports, kept beside a probe. They are hashed and summarised, and never judged."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vouchrl.core.errors import InputError, nearest, one_line
from vouchrl.core.text import check_size, read_text
from vouchrl.evidence.canonical import plain
from vouchrl.evidence.files import file_digest
from vouchrl.fabric.logs import SIZE_LIMIT, read_log
from vouchrl.fabric.runs import assess

FOLDER = "evidence"
TYPES = {
    "clustermax-audit": "the cluster's configuration, as a ClusterMAX audit found it",
    "nvidia-cre": "the cluster's readiness, as NVIDIA's Cluster Readiness Engine found it",
    "nccl-log": "bandwidth, as a run of nccl-tests printed it",
    "other": "whatever its sender says",
}

_JSON_LIMIT = 64 * 2**20
_CLUSTER = ("gpu_model", "nodes", "gpus_per_node", "driver_version", "nccl_version", "gpu_direct_rdma", "audited_at")
_READINESS = ("result", "name", "platform", "gpu", "totalNodes", "failedNodes", "excludedNodes")
_RUN = ("collective", "ranks", "status", "busbw_at_bytes", "busbw_GBps")


def parse_attachments(specs: Sequence[str]) -> list[tuple[str, Path]]:
    found = []
    for spec in specs:
        kind, colon, name = spec.partition(":")
        if not (colon and name and kind in TYPES):
            raise InputError(f"--evidence takes TYPE:PATH, where TYPE is {', '.join(TYPES)}{nearest(kind, TYPES)}")
        check_size(path := Path(name).expanduser(), SIZE_LIMIT)
        found.append((kind, path))
    return found


def stored_name(source: Path, folder: Path) -> str:
    """Return a file name for `source` that has only safe characters, and is not yet used in `folder`."""
    name, number = re.sub(r"[^\w.+-]", "_", source.name)[-100:], 1
    while (folder / (free := name if number == 1 else f"{number}-{name}")).exists():
        number += 1
    return free


def describe(kind: str, path: Path) -> dict[str, Any]:
    about = {"type": kind, "describes": TYPES[kind], "filename": path.name, "bytes": path.stat().st_size}
    return {**about, "sha256": file_digest(path), "summary": plain(_summary(kind, path))}


def _json(path: Path) -> Any:
    try:
        return json.loads(read_text(path, _JSON_LIMIT))
    except (ValueError, RecursionError):
        return None


def _picked(source: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    def shallow(value: Any) -> Any:
        return one_line(str(value)) if isinstance(value, dict | list) else value

    found = {key: source[key] for key in keys if key in source}
    return {key: list(map(shallow, v)) if isinstance(v, list) else shallow(v) for key, v in found.items()}


def _summary(kind: str, path: Path) -> dict[str, Any]:
    if kind == "other":
        return {}
    if kind == "nccl-log":
        runs = [_picked(assess(table).as_json(), _RUN) for table in read_log(path)]
        return {"recognised": bool(runs), "runs": runs}
    report = _json(path)
    if kind == "clustermax-audit" and isinstance(report, dict) and isinstance(report.get("cluster"), dict):
        sections = sorted(report["audit_data"]) if isinstance(report.get("audit_data"), dict) else []
        found = _picked(report, ["schema_version"]) | _picked(report["cluster"], _CLUSTER)
        return {"recognised": True, **found, "sections": sections}
    if kind == "nvidia-cre" and isinstance(report, dict) and "result" in report:
        listed = report["categories"] if isinstance(report.get("categories"), list) else []
        categories = [_picked(one, ("domain", "variant", "status")) for one in listed if isinstance(one, dict)]
        passed = report["result"] == "PASSED"  # the tool itself exits 0 on INCOMPLETE
        return {"recognised": True, **_picked(report, _READINESS), "passed": passed, "categories": categories}
    return {"recognised": False}
