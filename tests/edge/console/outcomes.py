"""Records of finished requests with known usage, for publishing directly to the log."""

import time

from bus.events.requests import Outcome, Request, RequestReceived, Step, build_final_event
from bus.events.usage import UsageRecord
from bus.protocols import Record
from moebus.config.template import Template
from moebus.core.caller import Caller
from moebus.core.calls import Call, Charge
from moebus.core.chat import ChatRequest, Message
from moebus.core.response import Reply, Usage
from tests.support import pipeline_config

TEMPLATE = Template(**pipeline_config.build_template(enable_cache=False))


def build_result_record(
    id, question="Why?", *, owner="admin", at=None, ms=100, cost=0.0, tokens=10, decision=None, **outcome
):
    at = time.time() - 5 if at is None else at
    request = Request(
        Caller(owner), ChatRequest([Message.from_text("user", question)], "team"), at, template_name="team"
    )
    request.template = TEMPLATE
    call = Call("c", "model", "expert:general", "general@lab", at, ms, usage=Usage(tokens, 0), cost=cost)
    call.reply = Reply("Because.", model="general@lab")
    step = Step("expert", at, ms, "judge.done", decision, [call])
    event = RequestReceived(id=id, owner=owner, request=request)
    return Record.from_event(build_final_event(event, step, Outcome(**{"answer": "Because."} | outcome)))


def build_usage_record(request_id, at, cost, *, owner="admin", started_at=0.0, call=None):
    if call is None:
        call = Call("", "model", "learner", "learner@lab", started_at)
        call.set_charges([Charge("learner@lab", Usage(100, 0), cost)])
    return Record.from_event(UsageRecord(id=request_id, owner=owner, at=at, background=True, call=call))


async def create_key_headers(gateway, owner, **settings):
    """Create a key and return its headers. `gateway.http` stays authenticated as the admin."""
    gateway.http.headers["authorization"] = f"Bearer {gateway.edge.authenticator.local_token}"
    response = await gateway.http.post("/v1/keys", json={"owner": owner, **settings})
    return {"authorization": f"Bearer {response.json()['secret']}"}
