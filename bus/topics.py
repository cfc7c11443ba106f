"""The topics, as topics.yaml defines them."""

from pathlib import Path

from pydantic import Field

from moebus.config.loader import ConfigModel, load_file

DEFAULT_TOPICS_FILE = Path(__file__).with_name("topics.yaml")
REPLIES = "edge.replies"
REQUESTS = "request.received"
QUEUED_JOBS = "job.queued"
DEAD_LETTERS = "dead.letters"
PIPELINE_LOG = "judge.done"
DIRECT_LOG = "direct.done"
FINISHED = (PIPELINE_LOG, DIRECT_LOG)  # every request completes on one of these
ERASURES = "erasures"
COMPACTABLE = (*FINISHED, "usage")  # keyed by request or call, so an erasure can use tombstones
COPY_HEADER = "moebus.copy_of"  # on a record that an erasure has rewritten: the original's `record_id`
ROLL_HEADER = "moebus.roll"  # on an empty record that an erasure has written to start a new segment


class Topic(ConfigModel):
    partitions: int = Field(1, gt=0)
    replication: int = Field(1, gt=0)
    min_in_sync: int | None = Field(None, gt=0)  # replicas that must confirm a record; all but one by default
    retention_hours: float = Field(168, gt=0)
    max_message_bytes: int = Field(1024 * 1024, gt=0)


class _TopicsFile(ConfigModel):
    defaults: Topic = Topic()
    topics: dict[str, Topic]


def load_topics(path: Path | None = None) -> dict[str, Topic]:
    """A topic that the file at `path` omits, such as one added by an upgrade, gets that file's `defaults`."""
    built_in = load_file(_TopicsFile, DEFAULT_TOPICS_FILE)
    file = load_file(_TopicsFile, path) if path else built_in
    # Jobs used to wait on REQUESTS, so its settings say how long they may wait and how large they may be.
    topics = built_in.topics | {QUEUED_JOBS: file.topics.get(REQUESTS, Topic())} | file.topics
    overrides = {name: topic.model_dump(exclude_unset=True) for name, topic in topics.items()}
    return {name: file.defaults.model_copy(update=fields) for name, fields in overrides.items()}
