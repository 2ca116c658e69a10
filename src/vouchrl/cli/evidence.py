"""`vouchrl verify`, `report`, `export` and `key`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from vouchrl.cli.output import JsonFlag, Result, respond

Key = Annotated[str | None, typer.Option(metavar="PUBLIC", help="The signer's public key: Ed25519 or gpg.")]
BaseModel = Annotated[str | None, typer.Option(metavar="PATH", help="An adapter's base model, if it has moved.")]
Sign = Annotated[str | None, typer.Option(metavar="KEYID", help="Sign the record with this gpg key too.")]


def _describe_verdict(result: Result) -> str:
    lines = [f"{result['verdict']}: {result['path']}"]
    for claim in result["claims"]:
        lines += [
            f"  {claim['status'].replace('_', ' '):<14}{claim['claim']} ({claim['name']})",
            f"{'':<18}{claim['how']}",
        ]
    lines += [f"Warning: {warning}" for warning in result["warnings"]]
    if span := result["bad_span"]:
        within = "" if span[0] == span[1] else f" (the cause lies in steps {span[0]} to {span[1]})"
        lines.append(f"First bad step: {result['first_bad_step']}{within}")
    return "\n".join(lines)


def verify(
    path: Annotated[Path, typer.Argument(help="Any record's folder, or a probe's flat file.", show_default=False)],
    key: Key = None,
    full: Annotated[bool, typer.Option("--full", help="Check every claim. This runs the run's grader code.")] = False,
    spot: Annotated[int | None, typer.Option(metavar="N", help="Replay N spans, drawn at random.")] = None,
    replay: Annotated[str | None, typer.Option(metavar="N|all", help="Compute the first N updates again.")] = None,
    regrade: Annotated[bool, typer.Option("--regrade", help="Grade again. This runs the run's grader code.")] = False,
    gym_url: Annotated[str | None, typer.Option(metavar="URL", help="The server to grade again with.")] = None,
    reward: Annotated[list[str] | None, typer.Option(metavar="FILE.py:NAME", help="A grader to use instead.")] = None,
    model: Annotated[str | None, typer.Option(metavar="PATH", help="The named model, if it has moved.")] = None,
    data: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Data that the run holds no copy of.")] = None,
    parent: Annotated[list[Path] | None, typer.Option(metavar="RUN", help="An ancestor that has moved.")] = None,
    nonce: Annotated[str | None, typer.Option(metavar="TEXT", help="The challenge that a probe must carry.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check a record against its files, and say of each claim whether it holds."""
    from vouchrl.verify import verify

    steps: Any = int(replay) if replay and replay.isdecimal() else replay
    options: dict[str, Any] = {"key": key, "regrade": regrade, "gym_url": gym_url, "model": model, "nonce": nonce}
    options |= {"full": full, "spot": spot, "data": data or (), "parent": parent or ()}
    respond(lambda: verify(path, replay=steps, reward=reward or (), **options), _describe_verdict, as_json)


def report(
    paths: Annotated[list[Path], typer.Argument(help="One or more runs, which overlay.", show_default=False)],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="The page.", show_default="report.html")] = None,
    key: Key = None,
    as_json: JsonFlag = False,
) -> None:
    """Verify runs, and write one self-contained page about them."""
    from vouchrl.verify.reporting import report

    respond(lambda: {"path": str(report(paths, out, key))}, lambda result: result["path"], as_json)


def export(
    run: Annotated[Path, typer.Argument(help="A run's folder.", show_default=False)],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the model.", show_default=False)],
    merge: Annotated[bool, typer.Option("--merge", help="Fold an adapter into its base model.")] = False,
    model: BaseModel = None,
    sign: Sign = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the model to ship, with a signed link to its run."""
    from vouchrl.train.export import export

    def work() -> Result:
        return {"path": str(export(run, out, merge=merge, model=model, sign=sign))}

    respond(work, lambda result: result["path"], as_json)


def key(as_json: JsonFlag = False) -> None:
    """Print the public key that others verify your records with."""
    from vouchrl.evidence import keys

    def work() -> Result:
        public = keys.signing_key().public_key()
        return {"public_key": keys.public_pem(public), "key_id": keys.key_id(public)}

    respond(work, lambda result: result["public_key"].strip(), as_json)
