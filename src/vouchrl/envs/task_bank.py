"""Synthetic issue titles to sort into bug, feature and spam. The two splits share no wording and no subject."""

import random
import re
from dataclasses import dataclass

LABELS = ("bug", "feature", "spam")

_PARTS = {
    "train": [
        "the login page", "the CSV export", "the search box", "the settings panel", "the file uploader",
        "the dashboard", "the API client", "the installer", "the calendar view", "the command line",
        "the report builder", "the mobile app",
    ],
    "test": [
        "the billing screen", "the image viewer", "the sync service", "the text editor", "the map widget",
        "the backup tool", "the plugin manager", "the print preview",
    ],
}  # fmt: skip
_WISHES = {
    "train": [
        "keyboard shortcuts", "a compact layout", "bulk editing", "custom themes", "an undo button", "offline mode",
        "sorting by date", "two-factor login",
    ],
    "test": ["drag and drop", "Spanish translations", "a history view", "saved filters", "voice input", "autosave"],
}  # fmt: skip
_GOODS = {
    "train": [
        "designer watches", "crypto coins", "diet pills", "casino chips", "real followers", "payday loans",
        "gift cards", "cheap flights",
    ],
    "test": ["luxury handbags", "lottery tickets", "miracle vitamins", "car insurance", "essay writing", "sneakers"],
}  # fmt: skip
_TITLES = {
    "train": {
        "bug": [
            "{part} crashes on startup", "Error 500 when opening {part}", "{part} freezes after the last update",
            "Wrong totals shown in {part}", "{part} fails with a null pointer exception", "Memory leak in {part}",
            "{part} does not load on Windows", "Data is lost when I close {part}",
        ],
        "feature": [
            "Add {wish} to {part}", "Please support {wish} in {part}", "It would be nice to have {wish}",
            "Proposal: {wish} for {part}", "Could {part} offer {wish}?", "Allow {wish} in {part}",
            "I would love {wish} in {part}", "New option for {wish}",
        ],
        "spam": [
            "Buy {goods} now, 90% off", "Best {goods} online, click here", "Win free {goods} today!!!",
            "Get rich fast with {goods}", "Hot deal on {goods}, visit our shop", "Call now for {goods}",
            "Limited offer: {goods} for you", "You have been selected for free {goods}",
        ],
    },
    "test": {
        "bug": [
            "{part} hangs and never recovers", "Segmentation fault in {part}", "{part} is broken since version 2.1",
            "Blank window instead of {part}", "{part} throws a timeout error", "{part} stopped working",
        ],
        "feature": [
            "Introduce {wish} in {part}", "Suggestion: give {part} {wish}", "Can we get {wish} for {part}?",
            "Consider adding {wish}", "Idea: {wish} in {part}", "{part} should also have {wish}",
        ],
        "spam": [
            "Order {goods} at the lowest price", "Claim your {goods} bonus before midnight",
            "Huge discount on {goods}, act fast", "Earn $500 a day selling {goods}",
            "Congratulations, you won {goods}", "Exclusive sale: {goods}, shipping included",
        ],
    },
}  # fmt: skip

INSTRUCTION = "Label each issue as bug, feature or spam."
EXAMPLES = [
    {"role": role, "content": content}
    for example in [
        ("Saving a file shows an error", "bug"),
        ("Add a dark mode", "feature"),
        ("Cheap sunglasses, buy two get one free", "spam"),
    ]
    for role, content in zip(("user", "assistant"), example, strict=True)
]
"""One few-shot example for each label. Without them a small model explores too few labels, and settles on one."""


@dataclass(frozen=True)
class Task:
    title: str
    label: str

    def reward(self, answer: str) -> float:
        """1 if the answer names the right label and no other."""
        named = set(re.findall(r"[a-z]+", answer.lower())) & set(LABELS)
        return float(named == {self.label})


def task(seed: int, split: str = "train") -> Task:
    """The task of `seed`. Consecutive seeds take the labels in turn, so a range of them is balanced."""
    if split not in _TITLES:
        raise ValueError(f"split must be 'train' or 'test', not {split!r}")
    choose, label = random.Random(seed).choice, LABELS[seed % len(LABELS)]
    title = choose(_TITLES[split][label]).format(
        part=choose(_PARTS[split]), wish=choose(_WISHES[split]), goods=choose(_GOODS[split])
    )
    return Task(title[0].upper() + title[1:], label)
