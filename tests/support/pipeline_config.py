"""A small pipeline whose models are named after their roles, so that a script can identify each call."""

import json

TWO_PART_QUESTION = "Explain why the sky is blue, and then write a short poem about it."
TWO_TASKS = {
    "tasks": [
        {"id": "a", "category": "science", "task": "Explain the colour of the sky", "depends_on": []},
        {"id": "b", "category": "creative_writing", "task": "Write a poem about the sky", "depends_on": []},
    ]
}
REPLIES = {
    "planner": json.dumps(TWO_TASKS),
    "science": "Air scatters blue light most.",
    "creative_writing": "Blue above, blue beyond.",
    "general": "The capital of France is Paris.",
    "judge": "Air scatters blue light. Blue above, blue beyond.",
}


def build_script(**replies):
    """`replies` maps a model name to a string, a MockResponse, or a function of the request."""

    def respond(request):
        response = (REPLIES | replies).get(request.model, "Hello there.")
        return response(request) if callable(response) else response

    return respond


def respond_in_sequence(*replies):
    """Return one of `replies` per call, then repeat the last one."""
    remaining = list(replies)
    return lambda request: remaining.pop(0) if len(remaining) > 1 else remaining[0]


def build_expert(*models, **settings):
    """A model is `name` or `name:role`."""
    specs = [dict(zip(("model", "role"), model.split(":"), strict=False)) | {"endpoint": "lab"} for model in models]
    return {"models": specs, **settings}


def build_template(**changes):
    categories = ("general", "science", "creative_writing")
    experts = {name: {"models": [{"model": name, "endpoint": "lab"}]} for name in categories}
    return {
        "planner_model": "planner@lab",
        "judge_model": "judge@lab",
        "enable_graphrag": False,
        "experts": experts,
    } | changes


def build_config(upstream, kind="openai", **changes):
    """The `team` template always calls its planner. `solo` has one expert and skips planning."""
    solo = build_template(experts={"general": {"models": [{"model": "general", "endpoint": "lab"}]}})
    return {
        "endpoints": {"lab": upstream.endpoint(kind)},
        "models": [{"model": "general@lab"}],
        "cache": {"semantic": False},
        "templates": {"team": build_template(planner_prompt="Keep tasks short."), "solo": solo},
    } | changes


def build_chat_body(question, model="team", **fields):
    return {"model": model, "messages": [{"role": "user", "content": question}], **fields}
