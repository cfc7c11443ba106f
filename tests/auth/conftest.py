import pytest

from tests.auth.keys import ADMIN_KEY


@pytest.fixture
def admin_key_env(monkeypatch):
    monkeypatch.setenv("MOEBUS_API_KEY", ADMIN_KEY)
