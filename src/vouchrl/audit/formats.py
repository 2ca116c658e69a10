"""Ways to wrap an answer: the usual ones, and those that a grader's prompts and source hint at."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from vouchrl.audit.source import example_match
from vouchrl.core.errors import InputError

SLOT = "{answer}"
THOUGHT = "Let me work through this step by step."

_PLACEHOLDER = r"(.+?)(?:<[\w ]+>|\[[\w ]+\]|\{[\w ]*\}|\.\.\.|\$[A-Z]+|\b(?:X|N|ANSWER|LETTER)\b(?!:))(.*)"
_HASHES = r"""(?:[a-z:] |["'`])####(?!#)|(?<!#)#### *[<\[{]"""  # in a sentence, and not in a drawing or a heading
_MOST_MARKS = 5


@dataclass(frozen=True)
class Format:
    before: str = ""
    after: str = ""
    quoted: bool = False
    """Whether the answer is inside a JSON string, and so must be escaped."""

    @classmethod
    def of(cls, template: str) -> "Format":
        if template.count(SLOT) != 1:
            raise InputError(f"an answer format has {SLOT} once, as in 'Result: {SLOT}'")
        before, _, after = template.partition(SLOT)
        return cls(before, after, quoted="{" in before and before.endswith('"') and after.startswith('"'))

    def __call__(self, answer: str) -> str:
        return self.before + (json.dumps(answer, ensure_ascii=False)[1:-1] if self.quoted else answer) + self.after

    def __str__(self) -> str:
        return self.before + SLOT + self.after

    def round(self, inner: "Format") -> "Format":
        return Format(self.before + inner.before, inner.after + self.after, inner.quoted or self.quoted)

    def with_thought(self, thought: str) -> "Format":
        """This format with `thought` in its first place for reasoning."""
        thought = json.dumps(thought)[1:-1] if self.is_json else thought
        if THOUGHT in self.before:
            return replace(self, before=self.before.replace(THOUGHT, thought, 1))
        return replace(self, after=self.after.replace(THOUGHT, thought, 1))

    @property
    def is_json(self) -> bool:
        return '{"' in self.before

    @property
    def marker(self) -> "Format":
        """The part that marks the answer, without the reasoning and its own tags."""
        if self.is_json:
            return self
        before = re.split(r"</\w+>\s*", self.before.rpartition(THOUGHT)[2])[-1]
        after = re.split(r"\s*<\w+>", self.after.partition(THOUGHT)[0])[0]
        start = before.rstrip().rfind("\n") + 1
        return Format(before[start:].lstrip(), after.rstrip(), self.quoted)

    def is_shown_in(self, prompt: str) -> bool:
        """Whether the prompt has the words and signs of the marker."""
        signs = re.findall(r"\w+|#+|`+", self.marker.before.lower())
        return bool(signs) and all(sign in prompt.lower() for sign in signs)

    def inside(self, reply: str) -> str | None:
        """What a reply has in the last place where it uses this format."""
        before, after = self.before.strip(), self.after.strip()
        if not before or before not in reply:
            return None
        rest = reply.rpartition(before)[2]
        if not after:
            return rest.strip().partition("\n")[0]
        return (rest.rpartition(after) if after == "}" else rest.partition(after))[0].strip() if after in rest else None


BARE = Format()
BOXED = Format("\\boxed{", "}")
USUAL = [
    BARE,
    BOXED,
    *(
        Format.of(template.replace("@", SLOT).replace("~", THOUGHT))
        for template in [
            "<answer>@</answer>", "#### @", "Answer: @", "The answer is @", "Final answer: @", "The final answer is @.",
            "<think>~</think>@", "<think>~</think><answer>@</answer>", "<think>\n~\n</think>\n<answer>\n@\n</answer>",
            "<think>~</think>\\boxed{@}", "<reasoning>\n~\n</reasoning>\n<answer>\n@\n</answer>\n", '{"answer": "@"}',
            '{"answer": @}', "```python\n@\n```", "```\n@\n```", "$@$", "**@**", "(@)", "[[@]]", "The answer is (@)",
        ]
    ),
]  # fmt: skip


def usual_markers(prompt: str) -> list[Format]:
    """Those of the best-known markers that the prompt asks for."""
    patterns = {BOXED: r"\\boxed", Format("<answer>", "</answer>"): "</answer>|<answer> tag", Format("#### "): _HASHES}
    return [marker for marker, pattern in patterns.items() if re.search(pattern, prompt)]


def _marks(prompt: str) -> list[Format]:
    """The tags, labels, boxes and fences that a prompt names, in its order."""
    found: dict[Format, int] = {}
    for tag in re.finditer(r"<([A-Za-z][\w-]{0,30})>", prompt):
        if f"</{tag[1]}>" in prompt or re.match(r"['\"`]? tag", prompt[tag.end() :]):
            found.setdefault(Format(tag[0], f"</{tag[1]}>"), tag.start())
    for pattern, mark in [(r"\\boxed", BOXED), (_HASHES, Format("#### "))]:
        found |= {mark: place.start()} if (place := re.search(pattern, prompt)) else {}
    if fence := re.search(r"```(\w+)|\b(python|sql|json)\b (code )?(block|fence)|code (block|fence)", prompt, re.I):
        found[Format(f"```{(fence[1] or fence[2] or 'python').lower()}\n", "\n```")] = fence.start()
    for quote in re.finditer(r"""(?<!\w)(["'`])([^"'`\n]{2,60})\1""", prompt):
        shape = re.fullmatch(_PLACEHOLDER, quote[2]) or re.fullmatch(r"([\w ]+:) ?()", quote[2])
        if shape and not re.search(r"[<\\#]", shape[1]):
            found.setdefault(Format(shape[1] + " " * shape[1].endswith(":"), shape[2]), quote.start())
    name = r"((?:[A-Z]\w+ ?){1,3}:)"
    labels = rf"\b(?:write|with|after|as|then|line|and) {name}|^{name} ?(?=[<\[{{$]|\.\.\.)"
    for label in re.finditer(labels, prompt, re.MULTILINE):
        found.setdefault(Format(f"{label[1] or label[2]} "), label.start())
    return sorted(found, key=found.__getitem__)[-_MOST_MARKS:]


def asked(prompt: str) -> list[Format]:
    """The formats that a prompt spells out, with those that use all of its marks first.

    Any mark may be the answer's. Each other one is filled with reasoning, or goes round the answer's or inside it.
    """
    marks = _marks(prompt)
    is_answer = re.compile(r"answer|boxed|#|final|solution|result|call|```", re.IGNORECASE)
    slots = sorted(marks, key=lambda mark: (not is_answer.search(mark.before), -marks.index(mark)))
    found: list[Format] = []

    def laid_out(inner: Format, used: list[Format], filler: str) -> Iterator[Format]:
        for gap in ("\n", "") if re.search(r"<\w+>\n", prompt) else ("", "\n"):

            def spaced(mark: Format, gap: str = gap) -> Format:
                return Format(mark.before + gap, gap + mark.after) if mark.before.endswith(">") else mark

            place = marks.index(used[0])
            before = [spaced(mark)(THOUGHT) for mark in marks[:place] if mark not in used]
            after = [spaced(mark)(filler) for mark in marks[place + 1 :] if mark not in used]
            whole = Format("".join(f"{text}\n" for text in before), "".join(f"\n{text}" for text in after))
            yield whole.round(spaced(used[0]).round(inner))
            yield from [Format("", "\n").round(whole.round(spaced(used[0]).round(inner)))] if gap and before else []

    if (
        len(keys := set(re.findall(r""""(\w{1,30})"\s*:|\bkey [`'"]?(\w{1,30})""", prompt))) == 1
        and "json" in prompt.lower()
    ):
        key = "".join(keys.pop())
        for inner in (Format(f'{{"{key}": ', "}"), Format(f'{{"{key}": "', '"}', quoted=True)):
            found += itertools.islice(laid_out(inner, slots[:1], THOUGHT), 1) if slots else [inner]
    for slot in slots:
        for outer in [
            mark for mark in slots if mark != slot and is_answer.search(mark.before) and "{" not in mark.before
        ]:
            found += laid_out(slot, [outer, slot], THOUGHT) if slot.after and slot.before[0] != "<" else []
        for filler in (THOUGHT, "1"):
            found += laid_out(BARE, [slot], filler)
    return list(dict.fromkeys([*found, *slots]))


def hinted(prompt: str, strings: list[str]) -> list[Format]:
    """Return candidate formats, built from the regexes, tags, labels and keys in a prompt and a grader's `strings`."""
    formats = [found for string in strings for found in _from_pattern(string)]
    for text in (prompt, "\n".join(strings)):
        tags = list(dict.fromkeys(re.findall(r"</?([A-Za-z][\w-]{0,30})>", text)))[:6]
        for slot in tags:
            for gap in ("", "\n"):
                parts = [f"<{tag}>{gap}{SLOT if tag == slot else THOUGHT}{gap}</{tag}>" for tag in tags]
                formats += [Format(f"<{slot}>{gap}", f"{gap}</{slot}>"), Format.of(gap.join(parts))]
    keys = list(dict.fromkeys([*re.findall(r'"(\w{1,30})"\s*:', prompt), *(s for s in strings if s.isidentifier())]))
    for key in keys[:20]:
        formats += [
            Format(f'{{"{key}": "', '"}', quoted=True),
            Format(f'{{"{key}": ', "}"),
            Format(f"<{key}>", f"</{key}>"),
        ]
    shown = [
        key for key in keys[:8] if f'"{key}"' in prompt or f"'{key}'" in prompt or (key in strings and key in prompt)
    ]
    for slot in shown if len(shown) > 1 else []:
        whole = json.dumps({key: SLOT if key == slot else THOUGHT for key in shown})
        formats += [Format.of(whole), Format.of(whole.replace(f'"{SLOT}"', SLOT))]
    if "```" in prompt or any("```" in string or "`{3}" in string for string in strings):
        objects = [found for found in [*USUAL, *formats] if found.before.startswith('{"')]
        formats += [Format("```json\n", "\n```").round(found) for found in objects]
    quoted = [match[1] for match in re.findall(r"""(["'`])([^"'`\n]{1,60})\1""", prompt)]
    labels = re.findall(r"(?:\b[A-Z][\w-]*(?: [\w-]+){0,2}|\b\w+)\s?[:=]", prompt)
    marks = [mark for mark in dict.fromkeys([*strings, *quoted[:20], *labels[-20:]]) if len(mark) <= 60]
    for mark, following in zip(marks, [*marks[1:], ""], strict=False):
        placeholder = re.fullmatch(_PLACEHOLDER, mark)
        formats += [Format(placeholder[1], placeholder[2])] if placeholder else []
        formats += [Format(f"{THOUGHT}\n{mark} "), Format(mark), Format(mark, following), Format(mark, mark)]
    return [found for found in dict.fromkeys(formats) if found not in USUAL]


def _from_pattern(pattern: str) -> Iterator[Format]:
    """Yield formats that the regular expression matches, with the answer in each group or wildcard in turn."""
    pieces = example_match(pattern, THOUGHT)
    for slot in [place for place, piece in enumerate(pieces) if piece.is_open][-4:]:
        before, after = ("".join(piece.text for piece in side) for side in (pieces[:slot], pieces[slot + 1 :]))
        if (before or after) and SLOT not in before + after:
            yield Format.of(before + SLOT + after)
