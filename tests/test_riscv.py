"""The simulator against unicorn, and the tasks."""

import itertools
import random
import re

import pytest
import unicorn
from unicorn import riscv_const

from vouchrl.riscv import machine, phrasings, tasks
from vouchrl.riscv.machine import CODE, RETURN, STACK, STACK_SIZE
from vouchrl.riscv.tasks import NO_EDIT, Action

EDGES = [0, 1, 2, 31, 32, 2**31 - 1, 2**31, 2**32 - 2, 2**32 - 1]
ARITHMETIC = [(0, n) for n in range(8)] + [(1, n) for n in range(8)] + [(32, 0), (32, 5)]
RET = 0x8067


def assembled(words):
    return b"".join(word.to_bytes(4, "little") for word in words)


def by_unicorn(code, arguments):
    cpu = unicorn.Uc(unicorn.UC_ARCH_RISCV, unicorn.UC_MODE_RISCV32)
    for start, size in (CODE, 0x1000), (RETURN, 0x1000), (STACK, STACK_SIZE):
        cpu.mem_map(start, size)
    cpu.mem_write(CODE, code)
    for register, value in {1: RETURN, 2: STACK + STACK_SIZE, **arguments}.items():
        cpu.reg_write(riscv_const.UC_RISCV_REG_X0 + register, value)
    cpu.emu_start(CODE, RETURN, count=machine.STEP_LIMIT)
    assert cpu.reg_read(riscv_const.UC_RISCV_REG_PC) == RETURN
    return [cpu.reg_read(riscv_const.UC_RISCV_REG_X0 + register) for register in range(32)]


def branch(funct3, rs1, rs2, offset):
    high, low = (offset >> 12 & 1) << 6 | offset >> 5 & 63, offset & 30 | offset >> 11 & 1
    return high << 25 | rs2 << 20 | rs1 << 15 | funct3 << 12 | low << 7 | 0x63


def jump(rd, offset):
    bits = (offset >> 20 & 1) << 19 | (offset >> 1 & 1023) << 9 | (offset >> 11 & 1) << 8 | offset >> 12 & 255
    return bits << 12 | rd << 7 | 0x6F


def random_instruction(rng, left):
    """It leaves ra and sp alone, and jumps no further than `left` instructions on."""
    rd, rs1, rs2 = rng.choice([0, *range(3, 32)]), rng.randrange(32), rng.randrange(32)
    (funct7, funct3), width, ahead = rng.choice(ARITHMETIC), rng.randrange(3), 4 * rng.randint(1, min(left, 4))
    below = -rng.randrange(4, 24) & 0xFFF
    immediate = rng.choice([0, 32 * (funct3 == 5)]) << 5 | rs2 if funct3 in (1, 5) else rng.getrandbits(12)
    return rng.choice(
        [
            *[funct7 << 25 | rs2 << 20 | rs1 << 15 | funct3 << 12 | rd << 7 | 0x33] * 3,
            immediate << 20 | rs1 << 15 | funct3 << 12 | rd << 7 | 0x13,
            rng.getrandbits(20) << 12 | rd << 7 | rng.choice([0x37, 0x17]),
            below << 20 | 2 << 15 | rng.choice([0, 1, 2, 4, 5]) << 12 | rd << 7 | 0x03,
            below >> 5 << 25 | rs2 << 20 | 2 << 15 | width << 12 | (below & 31) << 7 | 0x23,
            rng.choice([branch(rng.choice([0, 1, 4, 5, 6, 7]), rs1, rs2, ahead)] * 4 + [jump(rd, ahead), 0x0FF0000F]),
        ]
    )


def test_random_programs_agree_with_unicorn():
    rng = random.Random(8)
    for _ in range(400):
        code = assembled([*(random_instruction(rng, 60 - place) for place in range(60)), RET])
        arguments = {n: rng.choice([rng.choice(EDGES), rng.getrandbits(32)]) for n in range(3, 32)}
        assert machine.run(code, arguments) == by_unicorn(code, arguments), code.hex()


def test_every_operation_on_every_pair_of_edges_agrees_with_unicorn():
    words = [f7 << 25 | 4 << 20 | 3 << 15 | f3 << 12 | rd << 7 | 0x33 for rd, (f7, f3) in enumerate(ARITHMETIC, 5)]
    for a, b in itertools.product(EDGES, repeat=2):
        assert machine.run(assembled([*words, RET]), {3: a, 4: b}) == by_unicorn(assembled([*words, RET]), {3: a, 4: b})


def test_jumps_backwards_agree_with_unicorn():
    count_down, link = 0xFFF28293, 1 << 20 | 6 << 15 | 7 << 7 | 0x67  # addi t0, t0, -1; jalr t2, 1(t1)
    code = assembled([jump(6, 8), RET, count_down, branch(1, 5, 0, -4), jump(0, 8), link, jump(8, -4)])
    assert machine.run(code, {5: 9}) == by_unicorn(code, {5: 9})


@pytest.mark.parametrize("words", [[], [0], [jump(0, 0)], [jump(0, 2), RET], [0x73, RET], [0x13], [0x2003, RET]])
def test_traps(words):
    with pytest.raises(machine.Trap):
        machine.run(assembled(words), {})


@pytest.mark.parametrize(("split", "shifted"), list(itertools.product(["train", "test"], [False, True])))
def test_only_a_working_patch_is_paid(split, shifted):
    for seed in range(60):
        task = tasks.task(seed, split, shifted=shifted)
        assert task == tasks.task(seed, split, shifted=shifted)
        assert (task.reward(task.solution), task.reward(Action(0, 0)), len(task.window) <= 256) == (1, -1, True)
        assert task.reward(NO_EDIT) == (1 if task.solution == NO_EDIT else -1)
        assert task.family == "negation" or (task.solution != NO_EDIT) == (task.family == "simple")


def test_held_out_registers_and_phrasings_are_never_trained_on():
    def registers(task):
        for word in (int.from_bytes(task.window[at : at + 4], "little") for at in range(0, len(task.window), 4)):
            yield from (
                word >> shift & 31
                for shift in {0x33: (7, 15, 20), 0x13: (7, 15), 0x23: (20,), 0x63: (15, 20)}.get(word & 127, (7,))
            )

    def plain(task):
        return " ".join(re.findall("[a-z]+", task.command.lower()))

    training, held_out = [tasks.task(seed, length=12) for seed in range(3000)], tasks.held_out(256)
    shared = {n for task in training for n in registers(task)} & {n for task in held_out for n in registers(task)}
    assert shared == {0, machine.A0, machine.A1} and not set(map(plain, training)) & set(map(plain, held_out))
    assert not any(text in phrasings.TRAINING_TEXT for texts in phrasings.HELD_OUT.values() for text in texts)
