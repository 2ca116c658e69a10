"""Instructions in English. Those of held-out tasks share no template with training."""

import random
import re

# For each operation, ways to say it as a verb, a noun and a gerund.
WORDS = {
    "add": (["add", "sum", "plus"], ["sum", "addition", "total"], ["adding", "summing"]),
    "sub": (["subtract", "sub", "deduct", "minus"], ["difference", "subtraction"], ["subtracting", "deducting"]),
    "mul": (["multiply", "mul", "times"], ["product", "multiplication"], ["multiplying"]),
    "div": (["divide", "div"], ["quotient", "division"], ["dividing"]),
    "rem": (["take the remainder", "mod", "rem"], ["remainder", "modulo", "modulus"], ["taking the remainder"]),
    "xor": (["xor", "take the exclusive or"], ["xor", "exclusive or", "bitwise xor"], ["xoring", "using xor"]),
    "or": (["bitwise or", "take the bitwise or"], ["bitwise or", "logical or"], ["oring", "using bitwise or"]),
    "and": (["bitwise and", "take the bitwise and"], ["bitwise and", "logical and"], ["anding", "using bitwise and"]),
}


def _each(text: str) -> list[str]:
    return [part.strip() for part in text.split("|")]


# <v>, <n> and <g> are the wanted operation's verb, noun and gerund. In capitals they are another operation's.
_ASK = _each(
    """<v> | <v> | <v> them | <v> the inputs | <v> the two numbers | <v> both operands | <v> a and b | <n> | use <n>
    | compute the <n> | return the <n> of the two values | make it <v> | it should <v>
    | the function must <v> its arguments | fix the code to <v> | change it to <n> | the result is to be the <n>
    | try <g> | it should be <g> | we need the <n> | patch this so that it computes the <n> | i want the <n>
    | switch to <g> | make sure that it does <v> | <v> instead | <v> and nothing else
    | give me the <n>, nothing more | all it needs is <g> | can you make it <v>? | go for the <n>
    | the <n> is right | this should be a <n> | edit it to <v> | modify the function by <g>"""
)
_FORBID = _each(
    """do not <V> | do not <V> | don't <V> | never <V> | not <V> | not the <N> | no <N> | avoid <G> | stop <G>
    | without <G> | instead of <G> | rather than <G> | instead of the <N> | rather than <V> | it should not <V>
    | you must not <V> them | do not use <N> | the <N> is wrong | <G> is a bug | don't return the <N>
    | it must never compute the <N> | it shouldn't <V> | i do not want the <N> | no longer <V>
    | <G> was a mistake | not <G> | not a <N> | do not ever <V> | under no circumstances <V> | anything but <G>"""
)
_SWAP = _each(
    """replace the <N> with <n> | change <V> to <v> | turn the <N> into a <n> | switch from <G> to <g>
    | swap the <N> for <n>"""
)
_KEEP = _each(
    """leave it alone | leave the code as it is | do not change anything | don't touch it | keep it unchanged
    | no changes | make no edit | keep the program the same | do nothing | never modify this function
    | do not patch the bytes | it must stay untouched | preserve the code | leave this unchanged | keep as is
    | do not edit | no patch | no fix is required | there is no need to change it | it is correct already
    | nothing needs an edit | edit nothing | fix nothing
    | make no edits | no modifications | looks good | this | please |"""
)
"""Ways to ask for no edit. The last few name no operation at all, which also means no edit."""
_JOINS = [", ", ", ", "; ", ". ", " ", " and ", ", but ", ": ", " - "]
_OPENINGS = ["", "", "", "", "please ", "now ", "ok, ", "you should ", "just ", "for this one, ", "here, "]
_CLOSINGS = ["", "", "", ".", ".", "!", " please", " now", " here", ", thanks"]

HELD_OUT = {
    "ask": _each(
        """could you <v> these values? | this routine ought to <v> | the caller expects the <n>
        | what i need is a <n> | rewrite it by <g> the operands | output their <n>, nothing fancy"""
    ),
    "negation": _each(
        """whatever happens, do not <V>; <v> the values | <v> these, and at no point <V>
        | rather than <G> them, kindly <v> | the caller expects the <n> and never the <N>
        | <G> was wrong all along, so <v> | not a <N> this time but a <n> | we ought to be <g>, not <G>
        | don't ever <V>: go with the <n>"""
    ),
    "keep": _each(
        """this routine is fine, so leave it be | kindly keep every byte the same | whatever happens, change nothing
        | someone wanted it to <V>, but do not modify it | no patch is needed today
        | leave the <N> idea aside and don't edit"""
    ),
}
NEUTRAL = (
    "the a it this that these their them is be was to so for with by at of all i we you should must need needs want "
    "code function program result values inputs operands numbers compute return use please now here just what go can"
)
"""Words that carry none of an instruction's meaning."""
TRAINING_TEXT = " ".join(
    [NEUTRAL, *_ASK, *_FORBID, *_SWAP, *_KEEP, *_JOINS, *_OPENINGS, *_CLOSINGS]
    + [word for forms in WORDS.values() for form in forms for word in form]
)


def _training_template(kind: str, rng: random.Random) -> str:
    ask, forbid, keep = rng.choice(_ASK), rng.choice(_FORBID), rng.choice(_KEEP)
    if kind == "ask":
        parts = [ask]
    elif kind == "negation":
        parts = rng.choice([[ask, forbid]] * 4 + [[forbid, ask]] * 4 + [[rng.choice(_SWAP)]])
    else:
        other = re.sub("<.>", lambda slot: slot[0].upper(), ask)
        parts = rng.choice([[keep]] * 4 + [[other, keep], [keep, forbid], [forbid, keep], [keep, rng.choice(_KEEP)]])
    return rng.choice(_OPENINGS) + rng.choice(_JOINS).join(parts) + rng.choice(_CLOSINGS)


def instruction(kind: str, wanted: str, other: str, held_out: bool, rng: random.Random) -> str:
    """`kind` is `ask`, `negation` or `keep`."""

    def word(slot: re.Match[str]) -> str:
        return rng.choice(WORDS[wanted if slot[1].islower() else other]["vng".index(slot[1].lower())])

    text = re.sub("<(.)>", word, rng.choice(HELD_OUT[kind]) if held_out else _training_template(kind, rng))
    return rng.choice([text, text.capitalize(), text.upper(), text.title()]) if held_out else text
