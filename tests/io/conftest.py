"""Messages name settings as the command does."""

import pytest

from gpuimpute.cli.flags import as_flag
from gpuimpute.settings import mentioned_as
from tests.cli.conftest import command  # noqa: F401


@pytest.fixture(autouse=True)
def settings_are_flags():
    with mentioned_as(as_flag):
        yield
