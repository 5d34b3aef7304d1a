"""The host half of cuda_src/hopper/scheduler.cuh, which hands work items to the blocks of a persistent kernel."""

from typing import Any

from attnkit.device import launch, structs
from attnkit.device.cuda_runtime import Gpu
from attnkit.gpu.order import Work

_Schedule = structs.struct("hopper/scheduler.cuh", "Schedule")


class Scheduler:
    def __init__(self, work: Work, gpu: Gpu) -> None:
        self._needs_counter = work.items > gpu.multiprocessors
        self._blocks = gpu.multiprocessors if self._needs_counter else work.items
        self._schedule = _Schedule(order=work.order)

    def launch(self, function: launch.Function, **arguments: Any) -> None:
        """Queues a function that takes a `schedule` beside these arguments."""
        if self._needs_counter:
            counter = launch.zeroed_counter()
            self._schedule.counter = counter.data.ptr
        function(self._blocks, schedule=self._schedule, **arguments)
