"""Internal timeouts, intervals and batch sizes. docs/configuration.md describes each one."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from moebus.config.loader import ConfigModel


class Tuning(ConfigModel):
    cache_lookup_timeout_s: PositiveFloat = 0.3
    tool_retry_margin_s: NonNegativeFloat = 1  # leaves time to send the first reply
    expert_time_fraction: float = Field(0.8, gt=0, le=1)
    replan_time_factor: NonNegativeFloat = 2
    classifier_wait_s: NonNegativeFloat = 3  # enough to load the embedding model from disk, but not to download it
    learner_start_delay_s: NonNegativeFloat = 1
    memory_write_interval_s: NonNegativeFloat = 1  # embedded Chroma holds the GIL while it writes
    vector_insert_batch_size: PositiveInt = 64  # small enough that the write delays no stream noticeably
    vector_delete_batch_size: PositiveInt = 256
    stream_heartbeat_interval_s: PositiveFloat = 15  # clients and proxies close idle connections
    mcp_connect_timeout_s: PositiveFloat = 60  # a launcher such as npx may have to download the server first
    mcp_startup_wait_s: NonNegativeFloat = 20
    mcp_retry_interval_s: NonNegativeFloat = 10
    learner_idle_s: NonNegativeFloat = 2
    local_failover_timeout_s: PositiveFloat = 300  # allows for loading; half of the default request_timeout_s
    erasure_poll_interval_s: PositiveFloat = 1
    erasure_pass_interval_s: PositiveFloat = 5
    offset_commit_interval_s: PositiveFloat = 1
    consumer_stall_timeout_s: PositiveFloat = 15
    embedded_inline_write_bytes: NonNegativeInt = 262144  # a larger write on the event loop would delay streams
    embedded_consumer_buffer_bytes: NonNegativeInt = 1048576
    job_check_interval_s: PositiveFloat = 30
    stream_batch_interval_s: PositiveFloat = 0.05
    job_retry_initial_delay_s: PositiveFloat = 0.5
    job_retry_max_delay_s: PositiveFloat = 30
    checkpoint_call_delay_s: NonNegativeFloat = 0.02  # a step that ends sooner stores its calls in its own checkpoint


class TuningSettings(ConfigModel):
    tuning: Tuning = Field(default_factory=Tuning)
