"""Loads, stores, atomics and cp.async."""

from typing import Any

from attnkit.emulator.native import addresses, jit
from attnkit.emulator.native.control import stop_before
from attnkit.emulator.native.integers import BINARY, INTEGER
from attnkit.emulator.native.jit import Numbers, Value, lanes_of, return_if, when, where
from attnkit.emulator.native.operation import Operation, from_bits, operation, to_16_bits
from attnkit.emulator.native.races import SEVERAL_LANES, Stamp
from attnkit.emulator.native.state import (
    ATOMIC,
    LOCAL_WINDOW,
    READS,
    REPEATS_VALUE,
    TRACE_CAPACITY,
    WINDOWS,
    WRITES,
    Status,
)
from attnkit.emulator.ptx import bits_of

# State spaces, orderings, scopes and hints to the caches. Every access takes effect at once, so few of them matter.
_QUALIFIERS = (
    r"(\.(global|const|param|local|shared(::cta|::cluster)?|weak|volatile|relaxed|acquire|release|acq_rel"
    r"|cta|cluster|gpu|sys|nc|ca|cg|cs|lu|cv|wb|wt|L[12]::\w+))*"
)
_ELEMENTS = rf"(\.v[248])?\.({INTEGER}|f32|f64)"
_ATOMICS: dict[str, Any] = BINARY | {
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: where(old == expected, new, old),
    "inc": lambda old, limit: where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: where((old == 0) | (old > limit), limit, old - 1),
}


def _set_addresses(op: Operation, operand: int, space: str = "", index: int = 0) -> Value:
    """Makes an operand's addresses generic, and gives the bits in which they differ from the first active lane's.

    `index` counts the instruction's addresses.
    """
    space = space or next((name for name in WINDOWS if f".{name}" in op.opcode), "global")
    base = op.read(operand, "u32" if space == "shared" else "u64")
    op.warp.addresses[:] = (base + op.code.offsets[index]).to("s64") + WINDOWS.get(space, 0)
    return base ^ op.read(operand, base.type, lane=jit.first_lane(op.warp.active))


def _mode(op: Operation, mode: int) -> int:
    """An access that is volatile, or has an ordering, is meant to meet others. It counts as atomic."""
    return mode | ATOMIC if op.which("volatile", "relaxed", "acquire", "release") else mode


def _stamp(op: Operation, lane: Any = 0) -> Value:
    warp = op.warp
    return Stamp(warp.agent, lane, warp.pc, Numbers(warp.seen)[warp.agent] + 1).packed()


def _record(op: Operation, size: int, mode: int) -> None:
    stop_before(op.warp, op.grid.trace_length >= TRACE_CAPACITY, Status.TRACE_IS_FULL)
    with when(op.grid.trace != 0):
        addresses.record(op.warp.address, op.warp.active, size, mode)


def _locate(op: Operation, mask: Value, size: int, mode: Any, stamp: Value) -> None:
    status = addresses.locate(op.warp.address, mask, size, mode, stamp)
    return_if(status != 0, status)


def _memory_type(op: Operation) -> tuple[str, int]:
    """The integer type in which an element moves, and its size."""
    return f"{'s' if op.type[0] == 's' else 'u'}{bits_of(op.type)}", bits_of(op.type) // 8


@operation(rf"ldu?{_QUALIFIERS}{_ELEMENTS}")
def _load(op: Operation) -> None:
    warp, (kind, size), count, mode = op.warp, _memory_type(op), len(op.widths[0]), _mode(op, READS)
    differences = _set_addresses(op, 1)
    if not op.which("param", "const"):  # those come through the constant cache
        _record(op, count * size, mode)
    active, first = warp.active, jit.first_lane(warp.active)
    is_uniform = jit.across_lanes("or", differences & op.enabled(differences.bits)) == 0
    # One local address names another place in each lane.
    with when(is_broadcast := is_uniform & ~addresses.lies_in(LOCAL_WINDOW, warp.addresses[first])):
        stamp = _stamp(op, where(active == (active & -active), first, SEVERAL_LANES))
        status = addresses.locate_lane(warp.address, first, count * size, mode, stamp)
        return_if(status != 0, status)
        for index in range(count):
            op.write(0, jit.load(warp.pointers[first] + index * size, kind), index)
        return_if(is_broadcast, Status.RUNNING)
    _locate(op, active, count * size, mode, _stamp(op))
    for lane in lanes_of(active):
        for index in range(count):
            op.write(0, jit.load(warp.pointers[lane] + index * size, kind), index, lane)


@operation(rf"st{_QUALIFIERS}{_ELEMENTS}")
def _store(op: Operation) -> None:
    warp, (kind, size), count, mode = op.warp, _memory_type(op), len(op.widths[1]), _mode(op, WRITES)
    _set_addresses(op, 0)
    _record(op, count * size, mode)
    if not op.which("local", "param"):
        warp.last_stores[:] = where(jit.is_in(warp.active), warp.pc, warp.last_stores[:])
    if is_private := op.which("global", "local", "param"):
        _locate(op, warp.active, count * size, mode, _stamp(op))
    for lane in lanes_of(warp.active):
        values = [op.read(1, kind, index, lane) for index in range(count)]
        if not is_private:
            _locate_store(op, lane, values, mode)
        for index, value in enumerate(values):
            jit.store(warp.pointers[lane] + index * size, value)


def _locate_store(op: Operation, lane: Value, values: list[Value], mode: int) -> None:
    """Threads that all store one value to one place, as to a flag, do not race."""
    warp, size = op.warp, values[0].bits // 8
    status = addresses.locate_lane(warp.address, lane, len(values) * size, mode, _stamp(op, lane))
    with when(status != 0):
        return_if(status != Status.RACE_WITH_WRITE, status)
        return_if(Stamp.unpack(warp.fault_stamp).pc != warp.pc, status)
        for index, value in enumerate(values):
            return_if(jit.load(warp.pointers[lane] + index * size, value.type) != value, status)
        _locate(op, jit.constant(1) << lane, len(values) * size, mode | REPEATS_VALUE, _stamp(op))


@operation(
    rf"(atom|red){_QUALIFIERS}\.({'|'.join(_ATOMICS)})(\.noftz)?{_QUALIFIERS}({_ELEMENTS}|(\.v[248])?\.b?f16(x2)?)"
)
def _atomic(op: Operation) -> None:
    """`atom` gives the old value, and `red` gives nothing."""
    warp, (kind, size), first = op.warp, _memory_type(op), int(op.name == "atom")
    count, combine, mode = len(op.widths[first + 1]), _ATOMICS[op.which(*_ATOMICS)], READS | WRITES | ATOMIC
    sources = range(first + 1, first + (3 if op.has("cas") else 2))
    _set_addresses(op, first)
    _record(op, count * size, mode)
    _locate(op, warp.active, count * size, mode, _stamp(op))
    for lane in lanes_of(warp.active):
        for index in range(count):
            old = jit.load(pointer := warp.pointers[lane] + index * size, kind)
            operands = [old, *(op.read(source, kind, index, lane) for source in sources)]
            if "f16" in op.type:
                low, high = (combine(*(from_bits(x.to("u32") >> by, op.type) for x in operands)) for by in (0, 16))
                new = (to_16_bits(low, op.type) | (to_16_bits(high, op.type) << 16)).to(kind)
            else:
                new = combine(*(from_bits(x, op.type) for x in operands))
            jit.store(pointer, new)
            if first:
                op.write(0, old, index, lane)


@operation(r"cp\.async\.c[ag]\.shared(::cta)?\.global(\.L2::\w+)*\.b(32|64|128)\.(whole|size|ignore)")
def _copy_async(op: Operation) -> None:
    """The copy is made at once, but stamped with a clock that no thread has seen until it waits for the copy.

    The linker adds the size to the opcode, and whether the fourth operand is the source's size or says to ignore it.
    """
    warp, size = op.warp, bits_of(op.type) // 8
    stamp = Stamp(warp.copy_agent, 0, warp.pc, warp.copy_clock).packed()
    _set_addresses(op, 0, "shared")
    _record(op, size, WRITES)
    _locate(op, warp.active, size, WRITES, stamp)
    warp.sources[:] = warp.pointers[:]  # the targets, while `pointers` is reused

    def length(lane: Value | None) -> Value:
        if op.has("ignore"):
            return where(op.read(3, "pred", lane=lane), 0, size)
        return jit.minimum(op.read(3 if op.has("size") else 2, "u32", lane=lane), size).to("s64")

    _set_addresses(op, 1, "global", 1)
    reading = warp.active & jit.mask_of(length(None) > 0)
    addresses.record(warp.address, reading, size, READS)
    _locate(op, warp.active & jit.mask_of(length(None) == size), size, READS, stamp)
    for lane in lanes_of(warp.active):
        target, copied = warp.sources[lane], length(lane)
        jit.store(target, jit.constant(0, f"u{8 * size}"))
        with when(copied == size):
            jit.store(target, jit.load(warp.addresses[lane], f"u{8 * size}"))
        for byte in jit.count(0, copied % size):  # a part, which may end where its array does
            _locate(op, jit.constant(1) << lane, 1, READS, stamp)
            jit.store(target + byte, jit.load(warp.addresses[lane], "u8"))
            warp.addresses[lane] += 1
