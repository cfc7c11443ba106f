"""A linear model from a request's vector to a template's experts, fitted to example prompts by ridge regression."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy

from moebus.config.template import CATEGORIES, GENERAL, LONG_CONTEXT, VISION

if TYPE_CHECKING:
    from moebus.providers.local_embedder import Vectors

RIDGE = 1.0
LOGIT_SCALE = 10.0  # inverse softmax temperature, calibrated so that probabilities match accuracy
CUSTOM_WEIGHT = 50.0  # minimum total weight of an expert's custom examples, comparable to a topic's built-in ones
ABSENT_WEIGHT = 0.25  # of a topic with no expert, so that a custom expert on the same subject outranks it
UNCLEAR = "+unclear"  # follow-ups, and languages that the embedder does not support; not a valid expert name
# For a topic with no expert, a closer substitute than the general expert.
FALLBACK_CATEGORIES = {
    "data_analysis": "code_reviewer",
    "devops_sre": "code_reviewer",
    "security_analysis": "devops_sre",
    "math": "reasoning",
    "reasoning": "math",
    "medical_consult": "science",
}


@dataclass(frozen=True)
class TopicModel:
    experts: Sequence[str | None]  # for each topic; None means the planner
    weights: Vectors  # one column per topic

    def predict_expert(self, vector: Vectors) -> tuple[str | None, float]:
        odds = numpy.exp(LOGIT_SCALE * (vector @ self.weights))
        probabilities: dict[str | None, float] = {}
        for expert, probability in zip(self.experts, (odds / odds.sum()).tolist(), strict=True):
            probabilities[expert] = probabilities.get(expert, 0.0) + probability
        probabilities[None] = 0.0  # the planner is never selected; its probability only lowers the experts'
        expert = max(probabilities, key=probabilities.__getitem__)
        return expert, round(probabilities[expert], 3)


def fit_model(built_in: Mapping[str, Vectors], custom: Mapping[str, Vectors]) -> TopicModel:
    """`custom` has every expert of the template. Other topics are retained, or their requests would be misrouted."""
    # These two experts are selected by an image or by input length, not by the request's text.
    present = {name for name, rows in custom.items() if len(rows) or name not in (VISION, LONG_CONTEXT)}
    has_custom = any(name not in CATEGORIES for name in present)
    topics = sorted({*built_in, *present})
    groups = [(name, rows, max(1.0, CUSTOM_WEIGHT / len(rows))) for name, rows in custom.items() if len(rows)]
    for name, rows in built_in.items():
        is_downweighted = has_custom and name not in present and name != UNCLEAR
        groups.append((name, rows, ABSENT_WEIGHT if is_downweighted else 1.0))

    dimensions = built_in[GENERAL].shape[1]
    gram, sums = RIDGE * numpy.eye(dimensions), numpy.zeros((dimensions, len(topics)))
    for name, rows, weight in groups:
        gram += weight * (rows.T @ rows)
        sums[:, topics.index(name)] += weight * rows.sum(axis=0)

    def select_expert(topic: str) -> str | None:
        if topic not in present and (has_custom or topic in (UNCLEAR, VISION)):
            return None
        return next((name for name in (topic, FALLBACK_CATEGORIES.get(topic), GENERAL) if name in present), None)

    return TopicModel([*map(select_expert, topics)], numpy.linalg.solve(gram, sums).astype(numpy.float32))
