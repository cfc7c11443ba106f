"""Loaded by schemathesis. Generated names mostly return 404, so most are replaced with existing names."""

import json
import os
import random

import schemathesis

KNOWN_NAMES = json.loads(os.environ["FUZZ_KNOWN"])
REPLACE_PROBABILITY = 0.75
# Values that pass most schemas but can break stores and serialisers. Generated values rarely do.
EDGE_CASES = {
    int: [2**31, 2**53 + 1, 2**63, 2**64 - 1, 10**30],
    float: [1e308, 5e-324],
    str: ["\x00", "w" * 3000, "*", "%s{0}", "a\r\nb", "İß😀", "²", "@", "a@", "@lab", "role:", " "],
}
EDGE_CASE_PROBABILITY = 0.1
rng = random.Random(os.environ["FUZZ_SEED"])


@schemathesis.serializer("application/x-ndjson")
def serialize_ndjson(context, value):
    return json.dumps({"source": "notes", "text": value}, default=repr).encode()


def replace_values(values, known_names):
    for name, value in list(values.items() if isinstance(values, dict) else enumerate(values)):
        if isinstance(value, dict | list):
            replace_values(value, known_names)
        elif isinstance(value, str) and name in known_names and rng.random() < REPLACE_PROBABILITY:
            values[name] = rng.choice(known_names[name])
        elif type(value) in EDGE_CASES and rng.random() < EDGE_CASE_PROBABILITY:
            values[name] = rng.choice(EDGE_CASES[type(value)])


@schemathesis.hook
def before_call(context, case, **options):
    path_names = next((names for prefix, names in KNOWN_NAMES["by_path"].items() if case.path.startswith(prefix)), {})
    for values in (case.path_parameters, case.query, case.body):
        if isinstance(values, dict):
            replace_values(values, KNOWN_NAMES["anywhere"] | path_names)
