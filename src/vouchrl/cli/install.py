"""`vouchrl doctor`."""

from vouchrl.cli.output import JsonFlag, Result, respond


def _describe(result: Result) -> str:
    lines = [
        f"vouchrl {result['version']}. Auditing, probing with nccl-tests, verifying and reports need none of these."
    ]
    for part in result["parts"]:
        lines.append(f"{'present' if part['present'] else 'missing'}  {part['name']}: {part['detail']}")
        if not part["present"]:
            lines += [f"{'':9}for: {part['used_for']}", f"{'':9}add: {part['fix']}"]
    return "\n".join(lines)


def doctor(as_json: JsonFlag = False) -> None:
    """Say what is present, what is missing, and the command that adds it."""
    from vouchrl.doctor import doctor

    respond(doctor, _describe, as_json)
