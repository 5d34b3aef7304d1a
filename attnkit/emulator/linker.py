"""Make a function of PTX ready to run: give each register and variable a place, and each instruction a handler."""

import ctypes
import math
import re
import struct
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

# Importing these fills the table of native operations.
import attnkit.emulator.native.floats
import attnkit.emulator.native.loads
import attnkit.emulator.native.shuffles  # noqa: F401
from attnkit.emulator import flow, ptx
from attnkit.emulator.flow import Step, Term
from attnkit.emulator.memory import Allocation
from attnkit.emulator.native import control, operation, races
from attnkit.emulator.native.jit import LANES
from attnkit.emulator.native.state import LOCAL_WINDOW, MAX_OPERANDS, REGISTER_BYTES, Code
from attnkit.emulator.ptx import Line, Register, Variable
from attnkit.utils.errors import UnsupportedError
from attnkit.utils.sizes import round_up

# Left unused around each variable in shared memory, so that an overrun is caught. It keeps each byte in its bank.
SHARED_GAP = 1024
# These need nothing done, since every access takes effect at once and kernels run one after another.
_NO_EFFECT = re.compile(
    r"fence\.(?!proxy\.async(?!\.global))|membar\.|wgmma\.fence|setmaxnreg\.|griddepcontrol\.|createpolicy\.|nanosleep"
    r"|(cp\.async\.bulk\.)?prefetch"
)
_WRITES_SHARED = re.compile(r"(st|atom|red)\.(?!.*(global|local|param))")
_NUMBER = re.compile(r"[-\d]|WARP_SZ")


class Slot(NamedTuple):
    """A place among a warp's registers. Constants have one too, so that every operand is read alike."""

    row: int
    is_wide: bool


class Linked(NamedTuple):
    opcode: str
    operands: tuple[tuple[Slot, ...], ...]
    offsets: tuple[int, ...]
    lines: tuple[Line, ...]
    target: int | None


class Module:
    """A compiled program, with the memory of its global variables. `sources` has the text of its files."""

    def __init__(self, text: str, sources: Mapping[str, str]) -> None:
        self.functions, self.sources = ptx.parse(text), sources
        self._globals: dict[str, Allocation] = {}

    def address_of(self, variable: Variable, function: ptx.Function) -> int:
        if variable.name not in self._globals:
            self._globals[variable.name] = memory = Allocation(variable.size)
            size = ptx.bits_of(variable.type) // 8
            memory.bytes[:] = 0
            for index, text in enumerate(variable.values):
                other = function.scope.get(text.removeprefix("generic(").rstrip(")"))
                bits = self.address_of(other, function) if isinstance(other, Variable) else _bits(text, variable.type)
                memory.bytes[index * size :][:size] = list((bits % 256**size).to_bytes(size, "little"))
        return self._globals[variable.name].ptr


class Kernel:
    def __init__(self, module: Module, name: str) -> None:
        self.name, self.module, self._function = name, module, module.functions[name]
        self.parameters = {each: Allocation(each.size) for each in self._function.parameters}
        self.shared: dict[Variable, int] = {}  # the offset of each
        self.special_registers: dict[str, Slot] = {}
        self.local_size, self.register_rows = 0, 0
        self._locals: dict[Variable, int] = {}
        self._slots: dict[object, Slot] = {}
        self._constants: dict[Slot, int] = {}

        items = [
            x for x in flow.flatten(module.functions, name) if isinstance(x, str) or not _NO_EFFECT.match(x.opcode)
        ]
        steps, pcs = list[Step](), dict[str, int]()
        for item in items:
            if isinstance(item, str):
                pcs[item] = len(steps)
            else:
                steps.append(_specialised(item))
        if len(steps) > races.MAX_INSTRUCTIONS:
            raise UnsupportedError(f"{name} has {len(steps)} instructions; the emulator takes {races.MAX_INSTRUCTIONS}")
        self._lay_out_shared(steps)
        self.instructions = [Linked(x.opcode, self._operands(x), x.offsets, x.lines, pcs.get(x.target)) for x in steps]
        self.local_size, self._opcodes = round_up(self.local_size, 16), {each.opcode for each in steps}
        self.code = np.array([_encoded(each) for each in self.instructions], np.int64)
        self.file = next((each.lines[-1].file for each in steps if each.lines), "")

    def directive(self, name: str) -> tuple[int, ...]:
        """The numbers of one such as `.maxntid 256, 1, 1`."""
        found = re.search(rf"\.{name} ([\d, ]+)", self._function.directives)
        return tuple(map(int, found[1].split(","))) if found else ()

    def uses(self, *prefixes: str) -> bool:
        return any(opcode.startswith(prefixes) for opcode in self._opcodes)

    def granule(self) -> int:
        """The fewest bytes of shared memory that one write can cover. Races need to be tracked no more finely."""
        writes = (x for x in self._opcodes if _WRITES_SHARED.match(x) or x.startswith("cp.async.c"))
        sizes = (math.prod(map(int, re.findall(r"\.(?:v|[bsuf]|bf)(\d+)", opcode))) // 8 for opcode in writes)
        return min([16, *filter(None, sizes)])

    def new_registers(self) -> np.ndarray:
        """A warp's registers, with the constants filled in."""
        registers = np.zeros((self.register_rows, LANES), np.uint32)
        for (row, is_wide), bits in self._constants.items():
            if is_wide:
                registers[row : row + 2].view(np.uint64)[...] = bits % 2**64
            else:
                registers[row] = bits % 2**32
        return registers

    def own_line(self, lines: tuple[Line, ...]) -> Line:
        """Of the lines through which an instruction was inlined, the innermost in the kernel's own file."""
        return next((line for line in lines if line.file == self.file), lines[-1] if lines else Line(self.file, 0))

    def short_name(self, file: str) -> str:
        """A file's name among the module's sources. The compiler puts a folder before some."""
        names = (name for name in self.module.sources if f"/{file}".endswith(f"/{name.lstrip('/')}"))
        return max(names, key=len, default=file)

    def source_of(self, file: str) -> list[str]:
        return self.module.sources.get(self.short_name(file), "").split("\n")

    def _lay_out_shared(self, steps: list[Step]) -> None:
        """All that are dynamic start at one offset, after the rest."""
        terms = dict.fromkeys(term for step in steps for operand in step.operands for term in operand)
        variables = [term for term in terms if isinstance(term, Variable) and term.space == "shared"]
        end = 0
        for variable in sorted((x for x in variables if x.size), key=lambda x: int(x.name.rpartition("@")[2])):
            self.shared[variable] = round_up(end, variable.alignment) + SHARED_GAP
            end = self.shared[variable] + variable.size
        self.dynamic_shared_start = round_up(end, SHARED_GAP) + SHARED_GAP
        self.shared |= {variable: self.dynamic_shared_start for variable in variables if not variable.size}

    def _operands(self, step: Step) -> tuple[tuple[Slot, ...], ...]:
        return tuple(tuple(self._slot(term, step.opcode) for term in operand) for operand in step.operands)

    def _slot(self, term: Term, opcode: str) -> Slot:
        if isinstance(term, Register):
            return self._place(term.name, term.is_wide)
        if isinstance(term, Variable):
            return self._constant(self._address_of(term), True)
        if _NUMBER.match(term):
            return self._constant(_bits(term, opcode), "64" in opcode or ".wide" in opcode)
        slot = self._place(term, term == "_" or term.endswith(("64", "timer")))
        return slot if term == "_" else self.special_registers.setdefault(term, slot)

    def _place(self, key: object, is_wide: bool) -> Slot:
        if key not in self._slots:
            self._slots[key] = Slot(self.register_rows, is_wide)
            self.register_rows += 2 if is_wide else 1
        return self._slots[key]

    def _constant(self, bits: int, is_wide: bool) -> Slot:
        self._constants[slot := self._place((bits, is_wide), is_wide)] = bits
        return slot

    def _address_of(self, variable: Variable) -> int:
        if variable in self.parameters:
            return self.parameters[variable].ptr
        if variable.space in ("global", "const"):
            return self.module.address_of(variable, self._function)
        if variable.space == "shared":
            return self.shared[variable]
        if variable not in self._locals:
            self._locals[variable] = round_up(self.local_size, max(variable.alignment, 8))
            self.local_size = self._locals[variable] + variable.size
        # The arguments of a call live in local memory, and `ld.param` takes a generic address.
        return self._locals[variable] + (LOCAL_WINDOW if variable.space == "param" else 0)


def _bits(number: str, opcode: str) -> int:
    """Of a literal. Inline assembly may write a float in decimal, and then its type is the opcode's."""
    if number[:2].lower() in ("0f", "0d"):
        return int(number[2:], 16)
    if re.fullmatch(r"-?\d+(\.\d*)?([eE][-+]?\d+)?", number) and not number.lstrip("-").isdigit():
        return int.from_bytes(struct.pack("<d" if "f64" in opcode else "<f", float(number)), "little")
    return LANES if number == "WARP_SZ" else int(number.rstrip("U"), 0)


def _specialised(step: Step) -> Step:
    """Puts into the opcode what decides the handler, and what PTX leaves to an operand."""
    if re.match(r"cp\.async\.c[ag]\.", step.opcode):
        operands = step.operands[: -1 if "cache_hint" in step.opcode else None]
        extra = operands[3][0] if len(operands) > 3 else None
        kind = "whole" if extra is None else "ignore" if isinstance(extra, Register) and extra.is_predicate else "size"
        return step._replace(opcode=f"{step.opcode}.b{8 * _bits(str(operands[2][0]), '')}.{kind}", operands=operands)
    if step.opcode.startswith(("shl.", "shr.")) and isinstance(count := step.operands[2][0], str) and count.isdigit():
        return step._replace(opcode=f"{step.opcode}.literal")
    if step.opcode.startswith("mov") and str(step.operands[1][0]).startswith(("%clock", "%globaltimer")):
        return step._replace(opcode="clock", operands=step.operands[:1])
    return step


def _encoded(instruction: Linked) -> list[int]:
    """Its `Code`."""
    slots = [slot for operand in instruction.operands for slot in operand]
    widths = tuple(tuple(slot.is_wide for slot in operand) for operand in instruction.operands)
    if len(slots) > MAX_OPERANDS or not (handler := operation.handler(instruction.opcode, widths)):
        handler, slots = control.hand_to_python.address, []
    offsets = [*instruction.offsets, 0, 0]
    offsets = offsets[:2] if instruction.opcode.startswith("cp.") else [sum(offsets), 0]
    fields = [handler, instruction.target or 0, 0, 0, 0, 0, *offsets, *(slot.row * REGISTER_BYTES for slot in slots)]
    return fields + [0] * (ctypes.sizeof(Code) // 8 - len(fields))
