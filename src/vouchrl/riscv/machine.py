"""RV32IM, for one function: read-only code, a small stack and a limit on steps."""

from collections.abc import Callable, Mapping

CODE = 0x1000
STACK, STACK_SIZE = 0x8000, 0x1000
RETURN = 0x4000
"""The address in `ra`. Reaching it ends the run."""
STEP_LIMIT = 1000

ZERO, RA, SP, A0, A1 = 0, 1, 2, 10, 11
MASK = 2**32 - 1


class Trap(Exception):
    """The program did something that it may not, or did not return in time."""


def signed(value: int, bits: int = 32) -> int:
    value &= (1 << bits) - 1
    return value - (1 << bits) if value >> (bits - 1) else value


def _quotient(a: int, b: int) -> int:
    return -1 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


# By funct7 and funct3, on unsigned operands.
_ARITHMETIC: dict[tuple[int, int], Callable[[int, int], int]] = {
    (0, 0): lambda a, b: a + b,
    (32, 0): lambda a, b: a - b,
    (0, 1): lambda a, b: a << (b & 31),
    (0, 2): lambda a, b: signed(a) < signed(b),
    (0, 3): lambda a, b: a < b,
    (0, 4): lambda a, b: a ^ b,
    (0, 5): lambda a, b: a >> (b & 31),
    (32, 5): lambda a, b: signed(a) >> (b & 31),
    (0, 6): lambda a, b: a | b,
    (0, 7): lambda a, b: a & b,
    (1, 0): lambda a, b: a * b,
    (1, 1): lambda a, b: signed(a) * signed(b) >> 32,
    (1, 2): lambda a, b: signed(a) * b >> 32,
    (1, 3): lambda a, b: a * b >> 32,
    (1, 4): lambda a, b: _quotient(signed(a), signed(b)),
    (1, 5): _quotient,
    (1, 6): lambda a, b: a - b * _quotient(signed(a), signed(b)),
    (1, 7): lambda a, b: a - b * _quotient(a, b),
}
_BRANCHES: dict[int, Callable[[int, int], bool]] = {
    0: lambda a, b: a == b,
    1: lambda a, b: a != b,
    4: lambda a, b: signed(a) < signed(b),
    5: lambda a, b: signed(a) >= signed(b),
    6: lambda a, b: a < b,
    7: lambda a, b: a >= b,
}


def _on_stack(address: int, width: int) -> slice:
    start = (address & MASK) - STACK
    if not 0 <= start <= STACK_SIZE - width:
        raise Trap(f"address {address & MASK:#x} is not on the stack")
    return slice(start, start + width)


def _step(word: int, pc: int, x: list[int], stack: bytearray) -> int:
    """Execute `word`, and return the next address."""
    opcode, rd, funct3, funct7 = word & 127, word >> 7 & 31, word >> 12 & 7, word >> 25
    a, b, immediate, following = x[word >> 15 & 31], x[word >> 20 & 31], signed(word >> 20, 12), pc + 4
    if opcode == 0x33 and (funct7, funct3) in _ARITHMETIC:
        result = _ARITHMETIC[funct7, funct3](a, b)
    elif opcode == 0x13 and (funct3 not in (1, 5) or (funct7, funct3) in ((0, 1), (0, 5), (32, 5))):
        result = _ARITHMETIC[funct7 if funct3 == 5 else 0, funct3](a, immediate & MASK)
    elif opcode in (0x37, 0x17):  # lui, auipc
        result = (word & 0xFFFFF000) + (pc if opcode == 0x17 else 0)
    elif opcode == 0x03 and funct3 in (0, 1, 2, 4, 5):
        result = int.from_bytes(stack[_on_stack(a + immediate, 1 << (funct3 & 3))], "little", signed=funct3 < 4)
    elif opcode == 0x23 and funct3 < 3:
        stack[_on_stack(a + signed(funct7 << 5 | rd, 12), 1 << funct3)] = b.to_bytes(4, "little")[: 1 << funct3]
        return following
    elif opcode == 0x63 and funct3 in _BRANCHES:
        offset = word >> 31 << 12 | (rd & 1) << 11 | (funct7 & 63) << 5 | rd & 30
        return pc + signed(offset, 13) if _BRANCHES[funct3](a, b) else following
    elif opcode == 0x6F:  # jal
        offset = word >> 31 << 20 | word & 0xFF000 | (word >> 20 & 1) << 11 | word >> 20 & 0x7FE
        result, following = following, pc + signed(offset, 21)
    elif opcode == 0x67 and funct3 == 0:  # jalr
        result, following = following, (a + immediate) & ~1
    elif opcode == 0x0F and funct3 == 0:  # fence
        return following
    else:
        raise Trap(f"{word:#010x} at byte {pc - CODE} is not an instruction that may run")
    if rd:
        x[rd] = result & MASK
    return following


def run(code: bytes, arguments: Mapping[int, int], step_limit: int = STEP_LIMIT) -> list[int]:
    """Run `code`, and return the registers. `arguments` maps registers to their initial values."""
    x, stack, pc = [0] * 32, bytearray(STACK_SIZE), CODE
    x[RA], x[SP] = RETURN, STACK + STACK_SIZE
    for register, value in arguments.items():
        x[register] = value & MASK if register else 0
    for _ in range(step_limit):
        if pc % 4 or not 0 <= pc - CODE <= len(code) - 4:
            raise Trap(f"address {pc:#x} is not an instruction of the program")
        pc = _step(int.from_bytes(code[pc - CODE : pc - CODE + 4], "little"), pc, x, stack) & MASK
        if pc == RETURN:
            return x
    raise Trap(f"it did not return within {step_limit} steps")
