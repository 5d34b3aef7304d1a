import pytest
from hypothesis import settings

from attnkit import cuda_runtime

pytest.register_assert_rewrite("helpers")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (missing := cuda_runtime.what_is_missing()):
        pytest.skip(missing)
