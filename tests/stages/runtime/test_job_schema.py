"""Any producer input yields a job or a validation error, and the documented examples are valid."""

import json
import re
from contextlib import nullcontext
from itertools import product

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bus.events.requests import Request, RequestReceived
from moebus.config.cluster import ClusterSettings
from moebus.config.settings import load_config
from moebus.core.caller import Caller
from moebus.core.errors import MoebusError
from stages.runtime.jobs.schema import JobBody, compute_fingerprint, parse_job, read_fields, read_job_chat
from tests.support.pipeline_config import build_chat_body
from tests.support.running import ROOT

DOCS = (ROOT / "docs/jobs.md").read_text()
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=5), inner), max_leaves=5
)


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.dictionaries(st.sampled_from([*JobBody.model_fields, "other"]), values, max_size=2))
def test_any_job_is_rejected_or_round_trips_as_event(changes):
    try:
        document = parse_job(json.dumps(build_chat_body("Hi") | changes).encode())
        request = Request(Caller("ann"), read_job_chat(document), 0.0, expected=read_fields(document).expected)
        event = RequestReceived(id="id", owner="ann", request=request)
    except MoebusError as error:
        assert error.info.code == "invalid_request"
    else:
        assert RequestReceived.model_validate_json(event.encode()).encode() == event.encode()
        assert compute_fingerprint(dict(reversed(document.items())) | {"id": "other"}) == compute_fingerprint(document)


def test_documented_examples_and_defaults_match_code(tmp_path):
    job, config = (re.search(f"```{kind}\n(.*?)```", DOCS, re.DOTALL)[1] for kind in ("json", "yaml"))
    assert read_job_chat(parse_job(job.encode())).question == "Why is the sky blue?"
    (tmp_path / "ca.pem").touch()
    (tmp_path / "moebus.yaml").write_text(config)
    assert load_config(tmp_path / "moebus.yaml", {"MOEBUS_REDIS": "redis://host"}).kafka_sasl.username == "moebus"
    for name, field in ClusterSettings.model_fields.items():
        assert f"| `{name}` | {field.default} |" in DOCS if field.default else name in DOCS


def test_published_schema_matches_content_validation():
    schema = jsonschema.Draft202012Validator(JobBody.model_json_schema())
    contents = [{}, *({"content": value} for value in (None, "Hi", 5, {}, [5], [{"type": "audio"}]))]
    for role, content in product(("user", "assistant"), contents):
        document = {"messages": [{"role": role, **content}]}
        with nullcontext() if schema.is_valid(document) else pytest.raises(MoebusError):
            read_job_chat(document)
