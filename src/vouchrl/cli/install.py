"""`vouchrl doctor`."""

from typing import Annotated

import typer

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


def _describe_paths(result: Result) -> str:
    """A table in Markdown, to paste into a report."""
    model, work, stock = result["model"], result["work"], result["stock"]
    versions = ", ".join(f"{name} {number}" for name, number in result["packages"].items())
    lines = [
        f"vouchrl {result['version']} on {result['device']}, with {versions}.",
        f"A random {model['type']} ({model['shape']}) in {model['dtype']}, with LoRA. Prompts of "
        "{} and {} tokens, each with {samples} samples of {sample_tokens}; one group has no signal.".format(
            *work["prompt_tokens"], **work
        ),
        f"Stock TRL takes {stock['step_seconds']:.2f} s a step, and {stock['peak_bytes'] / 2**20:,.0f} MiB at most.",
        "",
        "| Path | Agrees | Gradient from stock's | Resume | Replay | Speed | Memory |",
        "|---|---|---|---|---|---|---|",
    ]
    shown = {"gradient": "{:.1e}", "resume": "{}", "replay": "{}", "speed": "{:.2f}x", "memory": "{:.2f}x"}
    for path in result["paths"]:
        cells = ["" if path[name] is None else form.format(path[name]) for name, form in shown.items()]
        agrees = {True: "yes", False: "NO", None: "not taken"}[path["agrees"]]
        lines.append(f"| {' | '.join([path['name'], agrees, *cells])} |")
    reasons = [f"{path['name']}: {path['reason']}" for path in result["paths"] if path["reason"]]
    return "\n".join([*lines, *[""] * bool(reasons), *reasons])


def doctor(
    as_json: JsonFlag = False,
    train: Annotated[bool, typer.Option("--train", help="Hold each fast path to stock TRL on this device.")] = False,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The shape for --train: tiny, 135m, 0.5b, 1.5b, or a model in a folder or the Hub's cache.",
            show_default="135m on a CPU, else 0.5b",
        ),
    ] = None,
) -> None:
    """Say what is present, what is missing, and the command that adds it."""
    from vouchrl.doctor import doctor

    respond(lambda: doctor(train=train, model=model), _describe_paths if train else _describe, as_json)
