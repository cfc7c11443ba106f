"""Settings for the bus and the shared state. Each is embedded unless its address is set."""

from typing import Annotated, Literal

from pydantic import Field

from moebus.config.loader import ConfigModel, FilePath
from moebus.config.validators import EnvVarName, build_pattern_validator, build_url_validator

_BROKER = r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:[0-9]{1,5})?"
BrokerList = Annotated[
    str, build_pattern_validator(f"{_BROKER}(, *{_BROKER})*", "write HOST:PORT, or several with commas between them")
]


class KafkaTls(ConfigModel):
    """The broker's certificate and name are always checked."""

    ca_file: FilePath | None = None  # default: the system's CA certificates
    cert_file: FilePath | None = None  # for a broker that requires a client certificate
    key_file: FilePath | None = None


class KafkaSasl(ConfigModel):
    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "PLAIN"
    username: str = Field(min_length=1)
    password_env: EnvVarName = "MOEBUS_KAFKA_PASSWORD"


class ClusterSettings(ConfigModel):
    kafka: BrokerList | None = None
    kafka_tls: KafkaTls | bool = False
    kafka_sasl: KafkaSasl | None = None
    redis: Annotated[str, build_url_validator("redis", "rediss", "unix")] | None = None
    topics: FilePath | None = None  # a modified copy of topics.yaml
    stage_concurrency: int = Field(1024, gt=0)  # events in flight per stage and process
    job_concurrency: int | None = Field(None, gt=0)  # cluster-wide; the default is derived from the endpoints
    max_queued_mb: int = Field(1024, gt=0)  # of one owner's jobs over HTTP that have not started; more get a 429
    job_attempts: int = Field(7, gt=0)  # per step whose models fail, before the job is dead-lettered
    request_timeout_s: float = Field(600, gt=0)
