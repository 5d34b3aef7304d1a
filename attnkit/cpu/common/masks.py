"""Look at a tile of a `mask` array, so that an empty one is skipped and a full one is not copied.

`pairs` are the tile's first row, its queries, its first column and its keys. Both tests stop at the first row that
settles them.
"""

from typing import Any

import numpy as np

from attnkit.cpu.common.panels import row_address
from attnkit.cpu.intrinsics import jit
from attnkit.cpu.intrinsics.pointers import at_address


@jit.inline
def _has_byte(mask: Any, batch: int, head: int, pairs: Any, kept: bool) -> bool:
    first_row, queries, column, keys = pairs
    for row in range(first_row, first_row + (queries if mask.row_stride else 1)):
        values = at_address(row_address(mask, batch, head, row) + column * mask.column_stride, np.uint8)
        found = False
        if mask.column_stride == 1:  # spelled out, so that it vectorises
            for key in range(keys):
                found |= (values[key] != 0) == kept
        else:
            for key in range(keys):
                found |= (values[key * mask.column_stride] != 0) == kept
        if found:
            return True
    return False


@jit.inline
def mask_hides_all(job: Any, batch: int, head: int, pairs: Any) -> bool:
    return job.read_mask != 0 and not _has_byte(job.mask, batch, head, pairs, True)


@jit.inline
def mask_keeps_all(job: Any, batch: int, head: int, pairs: Any) -> bool:
    return not _has_byte(job.mask, batch, head, pairs, False)
