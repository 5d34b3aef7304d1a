"""Which accuracy rule a result is held to."""

from types import ModuleType

from attnkit.verify import accuracy, fp8_accuracy

Expected = accuracy.Expected | fp8_accuracy.Expected


def rule(is_approximate: bool) -> ModuleType:
    """A module with `expect` and `expect_piece`."""
    return fp8_accuracy if is_approximate else accuracy
