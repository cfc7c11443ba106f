import pytest

from tests.edge.console.conftest import page  # noqa: F401
from tests.memory.conftest import relaxed_timeouts  # noqa: F401


@pytest.fixture(autouse=True)
def unrecorded_reviews(upstream):
    """The live gateway reviews its answers in the background, and those calls would be mistaken for a replay's."""
    upstream.records_reviews = False


@pytest.fixture(params=["embedded", pytest.param("kafka", marks=pytest.mark.servers)])
def bus(request):
    return request.getfixturevalue("cluster") if request.param == "kafka" else {}
