"""The built-in stages, in pipeline order. Subscriptions, replay, `status` and the AsyncAPI document derive from it."""

from stages.classify import CLASSIFY
from stages.curate import CURATE
from stages.direct.handler import DIRECT
from stages.expert.stage import EXPERT
from stages.ingest import INGEST
from stages.judge import JUDGE
from stages.learn import LEARN
from stages.plan.stage import PLAN
from stages.runtime.definition import StageRegistry

REGISTRY = StageRegistry(CLASSIFY, PLAN, EXPERT, JUDGE, CURATE, INGEST, LEARN, direct=DIRECT)
