from tests.memory.conftest import relaxed_timeouts  # noqa: F401
