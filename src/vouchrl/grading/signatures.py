"""How a grader is called: on a batch, as TRL does, or on one reply at a time, as verl does."""

import inspect
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from vouchrl.grading.keywords import REFERENCES, TRL_KEYWORDS

_REPLY_NAMES = (
    "solution_str", "predict_str", "completion", "response", "reply", "prediction", "predicted", "pred", "predict",
    "model_output", "model_response", "model_answer", "llm_output", "generation", "candidate", "hypothesis",
)  # fmt: skip
_VAGUE_REPLY_NAMES = ("output", "text", "content", "submission", "guess")
_REFERENCE_NAMES = (
    "ground_truth", "reference", "gold", "expected", "gt", "target", "label", "truth", "ref", "correct", "answer",
    "solution",
)  # fmt: skip
_NOT_REFERENCES = ("prompt", "question", "data_source", "extra_info")
_SCORE_KEYS = ("score", "reward")


@dataclass(frozen=True)
class Signature:
    keywords: list[str] = field(default_factory=list)
    """The parameters that are filled from TRL's keywords or from columns."""
    required: list[str] = field(default_factory=list)
    takes_any: bool = True
    reply: str | None = None
    """The parameter that takes one reply, or None if the grader takes a batch."""
    reference: str | None = None
    """The parameter that takes that reply's reference."""
    positional: tuple[str, ...] = ()
    """The parameters that cannot be passed by name."""
    is_async: bool = False

    def takes_one_reply(self, columns: Container[str]) -> bool:
        """With **kwargs, a parameter that names a column of the data is that column, as it is in TRL."""
        return self.reply is not None and not (self.takes_any and self.reply in columns)


def signature_of(grader: Callable[..., Any]) -> Signature:
    try:
        parameters = inspect.signature(grader).parameters.values()
    except ValueError:  # compiled functions may have no signature
        return Signature()
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    names, required = [p.name for p in named], [p.name for p in named if p.default is p.empty]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    reply = next(
        (name for name in _REPLY_NAMES if name in required), "solution_str" * ("solution_str" in names) or None
    )
    if not takes_any:  # without **kwargs and without TRL's keywords, it could not see a batch's completions
        others = [name for name in required if name not in _NOT_REFERENCES]
        likely = [*_VAGUE_REPLY_NAMES, *(name for name in others if not _is_reference(name))]
        likely += ["answer", "solution", *others] if len(others) > 1 else []
        reply = reply or next((name for name in likely if name in names), None)
    if reply is None or not set(names).isdisjoint(TRL_KEYWORDS):
        return Signature(names, required, takes_any)
    rest = [name for name in names if name not in (reply, *_NOT_REFERENCES)]
    needed = [name for name in rest if name in required]
    reference = next(iter([*filter(_is_reference, needed), *(n for n in rest if n in _REFERENCE_NAMES), *needed]), None)
    given = (reply, reference, "prompt", "extra_info")
    return Signature(
        [name for name in names if name != reply],
        [name for name in required if name not in given],
        takes_any,
        reply,
        reference,
        tuple(p.name for p in named if p.kind is p.POSITIONAL_ONLY),
        any(map(inspect.iscoroutinefunction, (grader, type(grader).__call__))),
    )


def _is_reference(name: str) -> bool:
    return any(f"_{word}_" in f"_{name}_" for word in _REFERENCE_NAMES)


def call(grader: Callable[..., Any], signature: Signature, keywords: dict[str, Any], wait: Callable[[Any], Any]) -> Any:
    """Return the grader's output for a batch. `wait` runs an awaitable to its end."""
    references = keywords.pop(REFERENCES, None)
    if signature.reply is None or not signature.takes_one_reply(keywords):
        output = grader(**{k: v for k, v in keywords.items() if signature.takes_any or k in signature.keywords})
        return wait(output) if inspect.isawaitable(output) else output
    columns = {"prompt": keywords["prompts"], **{k: v for k, v in keywords.items() if k not in TRL_KEYWORDS}}
    if (taker := signature.reference) and references is not None and (taker not in columns or _is_reference(taker)):
        columns[taker] = references
    # verl passes no other columns, and its graders hand their **kwargs on.
    others = ["data_source", "extra_info"] if signature.reply == "solution_str" else list(columns)
    names = [name for name in [*signature.keywords, *others * signature.takes_any] if name in columns]
    outputs = []
    for place, completion in enumerate(keywords["completions"]):
        arguments = {name: columns[name][place] for name in names}
        if "extra_info" in signature.keywords:
            arguments["extra_info"] = arguments.get("extra_info") or {}
        arguments[signature.reply] = completion if isinstance(completion, str) else completion[-1].get("content") or ""
        outputs.append(grader(*[arguments.pop(name) for name in signature.positional], **arguments))
    if inspect.isawaitable(outputs[0]):
        outputs = wait(_gathered(outputs))
    return [_score_in(output) for output in outputs]


async def _gathered(calls: list[Any]) -> list[Any]:
    import asyncio  # slow to import, and most graders do without

    return await asyncio.gather(*calls)


def _score_in(output: Any) -> Any:
    """verl's graders may return a dictionary with a `score`, or a tuple that starts with it."""
    if isinstance(output, Mapping):
        return next((output[key] for key in _SCORE_KEYS if key in output), output)
    return output[0] if isinstance(output, tuple) and output else output
