"""Adapters, and the redaction of their credentials."""

import sys
from types import SimpleNamespace
from urllib.parse import quote, quote_plus

import pytest

from moebus.core.redaction import redact_secrets
from moebus.providers.adapters.openai import OpenAIAdapter
from moebus.providers.presets import Preset, get_presets
from tests.providers.support import KEY, configure_one_model


async def test_one_adapter_module_and_one_preset_add_a_provider(start_harness, upstream, monkeypatch):
    class SigningAdapter(OpenAIAdapter):
        def authorize(self, outgoing):
            outgoing.headers["x-signature"] = f"{outgoing.path}:{self.provider.key}"
            return outgoing

    monkeypatch.setitem(sys.modules, "moebus.providers.adapters.signing", SimpleNamespace(ADAPTER=SigningAdapter))
    monkeypatch.setitem(get_presets(), "vendor", Preset(adapter="signing"))
    settings = configure_one_model(upstream, api_key_env="TEST_KEY")
    settings["endpoints"]["lab"]["kind"] = "vendor"
    assert (await (await start_harness(settings)).chat()).model == "m@lab"
    headers = {name.lower(): value for name, value in upstream.requests[-1].headers.items()}
    assert headers["x-signature"] == f"/chat/completions:{KEY}"
    assert "authorization" not in headers


SECRET = "pass word/+1"


@pytest.mark.parametrize(
    "encoded", [SECRET, quote(SECRET), quote(SECRET, safe=""), quote_plus(SECRET), SECRET.replace("/", "\\/")]
)
def test_redaction_covers_each_encoding_and_a_secret_that_contains_another(encoded):
    assert redact_secrets(f"a={encoded}&b", [None, "", "pass", SECRET]) == "a=[secret]&b"
