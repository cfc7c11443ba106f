import pytest

from tests.e2e.erasure import support
from tests.memory.conftest import relaxed_timeouts  # noqa: F401


@pytest.fixture(autouse=True)
def echo_prompts(upstream):
    upstream.script = support.create_script()
