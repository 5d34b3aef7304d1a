"""The operators' rules for `vmap`. Importing this registers them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit.interop import restore
from attnkit.interop.torch.operators import backward_op, forward_op, jvp_op


def _mapped(
    run: Callable[[list[Any]], Sequence[Tensor]],
    size: int,
    given: Sequence[Any],
    mapped_axes: Sequence[int | None],
    batch_axes: tuple[Sequence[int], Sequence[int]] | None,
) -> tuple[list[Tensor], list[int]]:
    """Runs an operator under `vmap`. It gives the results, and the mapped axis of each.

    With `batch_axes`, of the inputs and of the results, the mapped axis joins the batch. Otherwise it loops.
    """
    if batch_axes is None:
        pairs = list(zip(given, mapped_axes, strict=True))
        runs = [run([x if axis is None else x.select(axis, index) for x, axis in pairs]) for index in range(size)]
        return [torch.stack(parts) for parts in zip(*runs, strict=True)], [0] * len(runs[0])

    def joined(x: Tensor, axis: int | None, batch: int) -> Tensor:
        whole = x.expand(size, *x.shape).movedim(0, batch) if axis is None else x.movedim(axis, batch)
        return whole.flatten(batch, batch + 1)

    results = run(
        [
            x if x is None else joined(x, axis, batch)
            for x, axis, batch in zip(given, mapped_axes, batch_axes[0], strict=True)
        ]
    )
    return [x.unflatten(axis, (size, -1)) for x, axis in zip(results, batch_axes[1], strict=True)], list(batch_axes[1])


def _treats_sequences_alike(inputs: Sequence[Tensor], axes: Sequence[int | None], text: str) -> bool:
    has_batch = all(x.ndim - (axis is not None) == 4 and x.numel() for x, axis in zip(inputs, axes, strict=True))
    return len(inputs) == 3 and has_batch and not restore.sees_the_batch(text)


@forward_op.register_vmap
def _(info: Any, axes: Any, inputs: Sequence[Tensor], *constants: Any) -> Any:
    batch_axes = ([0, 0, 0], [0, 1]) if _treats_sequences_alike(inputs, axes[0], constants[0]) else None
    results, axes = _mapped(lambda each: forward_op(each, *constants), info.batch_size, inputs, axes[0], batch_axes)
    return tuple(results), tuple(axes)


@backward_op.register_vmap
def _(info: Any, axes: Any, given: Sequence[Tensor], d_lse: Tensor | None, *constants: Any) -> Any:
    def run(each: list[Any]) -> Sequence[Tensor]:
        return backward_op(each[1:], each[0], *constants)

    is_alike = _treats_sequences_alike(given[3:], axes[0][3:], constants[0])
    batch_axes = ([0, 0, 0, 1, 0, 0, 0], [0, 0, 0]) if is_alike else None
    return _mapped(run, info.batch_size, [d_lse, *given], [axes[1], *axes[0]], batch_axes)


@jvp_op.register_vmap
def _(info: Any, axes: Any, inputs: Sequence[Tensor], *others: Any) -> Any:
    def run(each: list[Any]) -> Sequence[Tensor]:
        return jvp_op(each[3:], *each[:3], *others[3:])

    batch_axes = ([0] * 6, [0, 1, 0, 1]) if _treats_sequences_alike(inputs, axes[0], others[3]) else None
    results, axes = _mapped(run, info.batch_size, [*others[:3], *inputs], [*axes[1:4], *axes[0]], batch_axes)
    return tuple(results), tuple(axes)
