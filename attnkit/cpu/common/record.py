"""Argument records. A kernel's one argument is the address of a C struct that the host fills and all threads share."""

import ctypes
import operator
import struct
from collections.abc import Mapping
from ctypes import c_double, c_int64
from typing import Any

import numba
import numpy as np

from attnkit.core.problem import Sequences

_FORMATS = {c_int64: "q", c_double: "d"}


class Record:
    """The layout of a C struct. Compiled code reads one through `pointers.record_at(address, record.type)`."""

    def __init__(self, *members: tuple[str, Any]) -> None:
        self.structure: Any = type("Structure", (ctypes.Structure,), {"_fields_": members})
        self.dtype: np.dtype = np.dtype(self.structure)
        self.type = numba.from_dtype(self.dtype)
        self.pack = struct.Struct("".join(_FORMATS.get(kind, f"{ctypes.sizeof(kind)}s") for _, kind in members)).pack
        self._in_order = operator.itemgetter(*(name for name, _ in members))

    def fill(self, values: Mapping[str, Any]) -> Any:
        """A new struct, with every field taken from `values` by its name. A nested struct is given as bytes."""
        return self.structure.from_buffer_copy(self.pack(*self._in_order(values)))


def fields(names: str, kind: Any = c_int64) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


def address(array: np.ndarray | None) -> int:
    """The address of an array's first element, or 0 for None."""
    return 0 if array is None else array.ctypes.data


# The threads' shared count of the tasks taken. It comes first, so that its address is the job's own.
TASK_COUNTER = ("next_task", c_int64)

TENSOR = Record(*fields("data batch_stride head_stride row_stride column_stride"))  # the strides count bytes

# These fields are copied from the members of the same name in `Problem`, and the addresses of those in `Operands`.
PROBLEM_FIELDS = "packed sequences heads group q_len kv_len dim v_dim page_size batch_origin head_origin"
OPTIONAL_OPERANDS = "lse row_max row_sum sinks k_scales v_scales"

# The address of an array or a function that a call does not need is 0.
_ATTENTION = [
    TASK_COUNTER,
    *fields("q k v bias mask", TENSOR.structure),
    *fields("args sequence_table scratch"),  # addresses; `args` are the variant's runtime arguments
    *fields(PROBLEM_FIELDS),
    *fields("lanes block_q pitch"),
    *fields("bias_at mask_at keys_at values_at panels_at scratch_per_thread"),  # byte offsets in a thread's scratch
    *fields("read_rows read_bias read_mask"),  # functions of rows.py
    *fields("keys_seen edit_scores drop_weights"),  # functions of codegen/hooks.py
    *fields("q_scale score_scale dropout_rescale", c_double),
]
_FORWARD = [
    *_ATTENTION,
    *fields("out", TENSOR.structure),
    *fields(f"page_table {OPTIONAL_OPERANDS}"),  # addresses
    *fields("write_rows read_keys scale_rows"),  # functions of rows.py
    *fields("lowest", c_double),  # the lowest finite score
]

# For the kernels that take `indices`, which are int32 here. cpu/index_lists.py describes the fields.
_SPARSE = [
    *fields("indices", TENSOR.structure),
    *fields("index_queries index_keys index_count heads_per_index packed_heads panel_heads panel_queries"),
    *fields("task_panels causal has_variant runs_at one_head_at"),
]

JOB = Record(
    *_FORWARD,
    *fields("block_kv threads"),
    *fields("multiply narrow_at narrow_pitch transposed_at"),  # for AMX
)
DECODE_JOB = Record(*_FORWARD, *fields("partials lists_at phase causal acc_bytes input_bytes v_in_k"))
SPARSE_JOB = Record(*_FORWARD, *_SPARSE, *fields("block_kv"))
# For the kernels that take their blocks from walk.py.
_WALK = [
    *_FORWARD,
    *fields("indices", TENSOR.structure),
    *fields("index_queries index_keys index_count heads_per_index block_kv threads"),
]
# A JVP has two of these. The second has the tangents as its q, k, v and out, and buffers of its own.
JVP_JOB = Record(*_WALK, *fields("tangent_job t_lse t_scores_at planes_at plane_bytes find_derivatives"))
STATS_JOB = Record(*_WALK, *fields("max_scores entropy key_mass limbs limb_count limbs_at"), *fields("one", c_double))
_BACKWARD = [
    *_ATTENTION,
    *fields("d_out d_q d_k d_v", TENSOR.structure),
    *fields("row_stats rows round phase block_kv padded_keys dim_vectors v_dim_vectors"),
    *fields("d_scores_at factors_at planes_at plane_bytes weights_at d_dots_at dkv_acc_at rows_at"),
    *fields("find_derivatives has_derivative add_param_grads param_count param_grads limbs starts has_bias_grad"),
    *fields("bias_grad", TENSOR.structure),  # only its strides are used, and they count elements
]
BACKWARD_JOB = Record(*_BACKWARD)
SPARSE_BACKWARD_JOB = Record(*_BACKWARD, *_SPARSE, *fields("shards"))  # it starts alike, for param_grads.py

# An entry of the sequence table. Tasks are numbered by sequence and then by head, and a last entry holds their count.
SEQUENCE = Record(*fields("first_task"), *fields(" ".join(Sequences._fields)))

# Numba can read a global, but not an attribute of one.
JOB_TYPE, DECODE_JOB_TYPE, BACKWARD_JOB_TYPE = JOB.type, DECODE_JOB.type, BACKWARD_JOB.type
SPARSE_JOB_TYPE, SPARSE_BACKWARD_JOB_TYPE = SPARSE_JOB.type, SPARSE_BACKWARD_JOB.type
JVP_JOB_TYPE, STATS_JOB_TYPE = JVP_JOB.type, STATS_JOB.type
SEQUENCE_TYPE, SEQUENCE_BYTES = SEQUENCE.type, SEQUENCE.dtype.itemsize
