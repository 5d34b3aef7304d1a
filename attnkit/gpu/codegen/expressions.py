"""A variant's code as the CUDA header that cuda_src/common/variant.cuh describes."""

import functools

import numpy as np

from attnkit.variants.derivative import BIAS, Derivative
from attnkit.variants.lowering import Code, Instruction
from attnkit.variants.tape import RELAXED
from attnkit.variants.variant import Variant

_TYPES = {"bool": "bool", "int32": "int", "int64": "i64", "uint32": "u32", "float32": "float", "float64": "double"}
_TYPES |= {"float16": "float16", "bfloat16": "bfloat16"}
_INPUTS = {"b": "at.batch", "h": "at.head", "q_pos": "at.q_pos", "kv_pos": "at.kv_pos"}
_INPUTS |= {"q_last": "last.q_pos", "kv_last": "last.kv_pos", "score": "score", "bias": "bias", "mask": "mask"}
_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "right_shift": ">>"}
_OPERATORS |= {
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
}
_OWN_FUNCTIONS = ("minimum", "maximum", "floor_divide", "remainder", "left_shift", "bit_length")
# These need care where 64-bit integers may wrap, and where floats must round just as NumPy's do.
_CAREFUL = ("add", "subtract", "multiply")
_PRECISE = ("log", "log2", "log10", "power")  # see common/precise.cuh
_TANH = "numpy::Tanh tanh = {}"  # a parameter, which hides the function of that name
_SIGNATURES = {
    "score": f"Sum score(const Params& p, Pair at, Sum score, Sum bias, {_TANH})",
    "visible": "bool visible(const Params& p, Pair at, bool mask)",
    "coverage": "Coverage coverage(const Params& p, Pair at, Pair last)",
    "kept": "bool kept(const Params& p, Pair at)",
    "dropout_row": "DropoutRow dropout_row(const Params& p, Pair at)",
    "kept_in_row": "bool kept_in_row(const Params& p, Pair at, DropoutRow row)",
    "slope": f"DualScore dual_score(const Params& p, Pair at, Sum score, Sum bias, {_TANH})",
    "partials": f"void partials(const Params& p, Pair at, Sum score, Sum bias, Partial* of_each_read, {_TANH})",
}
_FLAGS = {"score": "changes_scores", "visible": "hides_keys", "kept": "drops_weights"}
_LONGEST_UNROLLED, _PARAM_READ_LENGTH = 24, 12
_LENGTHS = {
    "load": 3,
    **dict.fromkeys(("exp", "exp2", "tanh"), 12),
    **dict.fromkeys(("expm1", "log", "log2", "log10", "log1p", "sqrt", "sin", "cos", "erf", "power"), 30),
    **dict.fromkeys(("divide", "floor_divide", "remainder", "fmod"), 30),
}


@functools.cache
def header(variant: Variant | None, derivative: Derivative | None) -> tuple[str, str]:
    lines = ["struct Variant : Plain {"]
    for name, code in variant.hooks._asdict().items() if variant else ():
        if code and name in _FLAGS:
            lines.append(f"  static constexpr bool {_FLAGS[name]} = true;")
        if name in long_hooks(variant):
            lines.append(f"  static constexpr bool {name}_is_long = true;")
        if code and name == "score" and any(each[:2] == ("tanh", "float32") for each in code.instructions):
            lines.append("  static constexpr bool score_has_tanh = true;")
        if code:
            lines += _function(name, code)
        if code and name == "kept":
            lines += _kept_in_two_steps(code)
    lines += ["};", "", "struct Derivative : NoDerivative {"]
    if derivative and derivative.slope:
        lines += ["  static constexpr bool has_derivative = true;", *_function("slope", derivative.slope)]
    if derivative and derivative.partials:
        lines.append(f"  static constexpr bool has_bias_grad = {str(BIAS in derivative.sources).lower()};")
        lines.append(f"  static constexpr int PARAM_READS = {len(derivative.sources)};")
        if _length(derivative.partials) + _PARAM_READ_LENGTH * len(derivative.sources) > 2 * _LONGEST_UNROLLED:
            lines.append("  static constexpr bool partials_are_long = true;")
        lines += _function("partials", derivative.partials)
    return "generated/variant.cuh", "\n".join([*lines, "};", ""])


def long_hooks(variant: Variant | None) -> list[str]:
    """The hooks that the kernels run in a loop, where shorter ones get a copy for each score."""
    hooks = {"score": variant.hooks.score, "visible": variant.hooks.visible} if variant else {}
    return [name for name, code in hooks.items() if code and _length(code) > _LONGEST_UNROLLED]


def _length(code: Code) -> int:
    """Roughly the machine instructions that it takes for each further key."""
    per_key = (code.instructions[i] for i in _depending_on(code, "kv_pos", "score", "bias", "mask"))
    return sum(_LENGTHS.get(op, 1) * (2 if name.endswith("64") else 1) for op, name, operands, _ in per_key if operands)


def _depending_on(code: Code, *inputs: str) -> set[int]:
    found: set[int] = set()
    for i, (op, _, operands, _) in enumerate(code.instructions):
        if op in inputs or found.intersection(operands):
            found.add(i)
    return found


def _kept_in_two_steps(code: Code) -> list[str]:
    """The cut is at the two values that depend on the query but not on the key, and that the key's part reads."""
    per_key, per_query = _depending_on(code, "kv_pos"), _depending_on(code, "q_pos")
    words = sorted({operand for i in per_key for operand in code.instructions[i].operands} & (per_query - per_key))
    rest = [
        Instruction("row_word", each.type, (), words.index(i)) if i in words else each
        for i, each in enumerate(code.instructions)
    ]
    first_step, second_step = Code(code.instructions, tuple(words)), Code(tuple(rest), code.results)
    return [*_function("dropout_row", first_step), *_function("kept_in_row", second_step)]


def _function(name: str, code: Code) -> list[str]:
    needed, numbered = set(code.results), list(enumerate(code.instructions))
    for i, each in reversed(numbered):
        needed.update(each.operands if i in needed else ())
    lines = [f"const {_TYPES[each.type]} t{i} = {_expression(each)};" for i, each in numbered if i in needed]
    results = [f"t{i}" for i in code.results]
    if name == "partials":
        lines += [f"of_each_read[{i // 2}] = {{{', '.join(results[i : i + 2])}}};" for i in range(0, len(results), 2)]
    else:
        lines.append(f"return {results[0]};" if len(results) == 1 else f"return {{{', '.join(results)}}};")
    return [f"  static INLINE {_SIGNATURES[name]} {{", *(f"    {line}" for line in lines), "  }"]


def _expression(instruction: Instruction) -> str:
    op, name, operands, detail = instruction
    kind, x = _TYPES[name], [f"t{i}" for i in operands]
    if op in _INPUTS:
        return _INPUTS[op]
    if op == "constant":
        if "float" in name:  # by its bits, which also spells infinity and NaN
            return f"__longlong_as_double({np.float64(detail).view(np.uint64):#x}ull)"
        return f"{kind}({int(detail)}ll)"
    if op == "number":
        return f"p.word<{kind}>({detail})"
    if op == "row_word":
        return f"row.words[{detail}]"
    if op == "load":
        return f"numpy::load(p.word<const {kind}*>({detail}) + {x[0]})"
    if op == "cast":
        return f"{kind}(numpy::round_to_odd({x[0]}))" if name.endswith("16") else f"{kind}({x[0]})"
    if op == "where":
        return f"{x[0]} ? {x[1]} : {x[2]}"
    is_careful = name.endswith("64") or (name == "float32" and detail != RELAXED)
    if op in _OWN_FUNCTIONS or (op in _CAREFUL and is_careful) or (op == "power" and "int" in name):
        return f"numpy::{op}({', '.join(x)})"
    if op in _PRECISE and name == "float64" and detail != RELAXED:
        return f"precise::{op}({', '.join(x)})"
    if op in _OPERATORS:
        return f"{x[0]} {_OPERATORS[op]} {x[1]}"
    return f"{ {'absolute': 'abs', 'power': 'pow'}.get(op, op) }({', '.join(x)})"
