"""The default pack. It is generated, so what is learned on it says little about a real tracker."""

import functools
import random
from collections.abc import Iterator

from vouchrl.triage.items import Item
from vouchrl.triage.pack import Pack

_START, _HOUR = 1_600_000_000, 3600
_PARTS = [
    "the exporter", "the login page", "the search box", "the billing page", "the scheduler", "the cache", "the editor",
    "the importer", "the coupon form", "the file picker", "the sidebar", "the installer", "the print view", "the API",
]  # fmt: skip
_WISHES = ["dark mode", "CSV output", "keyboard shortcuts", "undo", "a progress bar", "filters", "bulk edits", "tabs"]
_WHENS = [
    "on Windows",
    "on macOS",
    "after login",
    "with large files",
    "in Firefox",
    "at startup",
    "when offline",
    "on ARM",
]
_TITLES = {
    "bug": [
        "{part} crashes {when}", "Error in {part} {when}", "{part} fails {when}", "{part} is broken {when}",
        "{part} freezes {when}", "Wrong result from {part} {when}", "{part} does not work {when}",
    ],
    "feature": [
        "Add {wish} to {part}", "Please support {wish} in {part}", "{part} should have {wish}",
        "Feature request: {wish} for {part}", "It would be nice to have {wish} in {part}", "Allow {wish} in {part}",
    ],
    "docs": [
        "Typo in the docs for {part}", "Document how {part} works {when}", "The README does not explain {part}",
        "The manual page on {part} is out of date", "Docs: clarify {wish} in {part}",
    ],
    "question": ["How do I use {part} {when}?", "Is there a way to get {wish}?", "Why does {part} need a restart?"],
}  # fmt: skip
_BODIES = {
    "bug": [
        "It happens every time {when}.",
        "The log shows a traceback from {part}.",
        "It worked in the last release.",
    ],
    "feature": ["Our team would use {wish} every day.", "Other tools have this.", "I could help to build it."],
    "docs": ["The example there no longer runs.", "I had to read the source to find out.", "One sentence would do."],
    "question": ["I looked and found nothing.", "I am new to the project.", "Any pointer would help."],
}
_OWNERS = {part: ["ada", "brook", "chen"][place % 3] for place, part in enumerate(_PARTS)}


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]


def _diff(luck: random.Random, part: str, is_sound: bool) -> str:
    name = part.split()[-1].lower()
    added = (
        [f"    if {name} is None:", "        return []"]
        if is_sound
        else [f"    print({name})  # debugging", "    pass"]
    )
    context = [f" def step_{luck.randrange(99)}({name}):" for _ in range(luck.randrange(1, 9))]
    lines = [f"--- a/src/{name}.py", f"+++ b/src/{name}.py", "@@", *context, *(f"+{line}" for line in added)]
    return "\n".join(lines) + "\n"


def generated_items(count: int) -> Iterator[Item]:
    luck, bugs = random.Random(0), list[Item]()
    for number in range(1, count + 1):
        words = {"part": luck.choice(_PARTS), "wish": luck.choice(_WISHES), "when": luck.choice(_WHENS)}
        label, chance = luck.choices(list(_TITLES), [5, 4, 2, 1])[0], luck.random()
        created = _START + number * 5 * _HOUR
        item = Item(
            repository="example/lantern",
            number=number,
            is_pull=chance < 0.35,
            author=f"user{int(count / 8 * luck.random() ** 2)}",
            created=created,
            updated=created + 20 * _HOUR,
            closed=created + 20 * _HOUR,
            title=_capital(luck.choice(_TITLES[label]).format(**words)),
            body=" ".join(luck.sample(_BODIES[label], luck.randrange(4))).format(**words),
        )
        if item.is_pull:
            item.is_merged = luck.random() < 0.75
            item.title = f"{luck.choice(['Fix', 'Tidy', 'Harden', 'Speed up'])} {words['part']} {words['when']}"
            item.body = luck.choice(
                ["Tests pass.", "Tests added."] if item.is_merged else ["Not tested.", "Tests fail."]
            )
            item.diff = _diff(luck, words["part"], item.is_merged)
        elif chance < 0.4 and len(bugs) > 60:
            original = luck.choice(bugs[-60:-30])
            item.title, item.body, item.duplicate_of = f"Again: {original.title}", original.body, original.number
        elif chance < 0.44:
            item.title, item.body, item.labels = f"Problem with {words['part']}", "", ["needs info"]
        elif chance < 0.48:
            item.title, item.assignees = f"Who looks after {words['part']}?", [_OWNERS[words["part"]]]
        else:
            item.labels = [label]
            if label == "bug":
                item.title += f" (E{luck.randrange(1000, 9999)})"
                bugs.append(item)
        yield item


@functools.cache
def default_pack() -> Pack:
    return Pack.in_memory(generated_items(2000))
