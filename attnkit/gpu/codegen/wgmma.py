"""Write out the `wgmma` instructions that a kernel needs. Each width names its registers one by one."""

import functools
from string import Template

import numpy as np

from attnkit.device.cuda_compiler import SOURCE_ROOT
from attnkit.device.formats import FORMATS

CAPABILITY = 90  # no other has these instructions


@functools.cache
def header(dtype: np.dtype, *widths: int) -> tuple[str, str]:
    """The name and text of the header that ptx/wgmma.cuh includes."""
    return _filled("wgmma_shape.cuh.in", widths, type=FORMATS[dtype].ptx_type)


@functools.cache
def header_of_8_bits(*widths: int) -> tuple[str, str]:
    return _filled("wgmma_8_bit_shape.cuh.in", widths)


def _filled(file: str, widths: tuple[int, ...], **more: str) -> tuple[str, str]:
    template = Template((SOURCE_ROOT / "ptx" / file).read_text("utf-8"))
    shapes = []
    for width in sorted(set(widths)):
        count = width // 2
        shapes.append(
            template.substitute(
                {f"operand{i}": f"%{count + i}" for i in range(6)},
                width=width,
                accumulators=", ".join(f"%{i}" for i in range(count)),
                outputs=", ".join(f'"+f"(d[{i}])' for i in range(count)),
                integer_outputs=", ".join(f'"+r"(d[{i}])' for i in range(count)),
                **more,
            )
        )
    return "generated/wgmma_shapes.cuh", "\n".join(shapes)
