"""Settings, from `cityahead.toml`, then `CITYAHEAD_*` variables, then flags."""

import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, FilePath, SecretStr, ValidationError
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from cityahead.errors import CityaheadError
from cityahead.operators.ablation import ExplanationSampler
from cityahead.operators.interfaces import Job

SETTINGS_FILE = Path("cityahead.toml")
DEFAULT_PREFIX = "city"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="CITYAHEAD_", env_ignore_empty=True)

    brokers: str = "127.0.0.1:9092"
    triton: str | None = None
    repo: str | None = None
    prefix: str = Field(DEFAULT_PREFIX, pattern=r"^[\w.-]{1,150}$")
    topics: dict[str, str] = {}
    topic_configs: dict[str, str | int | float] = {}
    state_topic_configs: dict[str, str | int | float] = {}

    timezone: str | None = None
    holidays: str | None = None
    step: str | None = None
    horizon: str | int | None = None
    quantiles: list[float] = []
    forecast_every: int = Field(1, ge=1)
    calibrate: bool = True

    alerts: list[dict[str, Any]] = []

    explain: str | float | None = None
    explain_memory_mb: int = Field(128, ge=0)
    watch: list[str] = []
    motion_every: int = Field(1, ge=1)
    threads: int = Field(1, ge=1)
    device: Literal["auto", "cpu", "cuda"] = "auto"

    partitions: int = Field(4, ge=1)
    partitioner: Literal["murmur2", "crc32"] = "murmur2"
    replicas: int = Field(3, ge=1)
    retention_days: float = Field(7, gt=0)
    erasure_delay_ms: int = Field(86_400_000, ge=1)

    quiet_flush: bool = True
    quiet_ms: int = Field(200, ge=0)
    grace_ms: int = Field(30_000, ge=0)
    session_timeout_ms: int = Field(15_000, ge=1000)
    connect_timeout_ms: int = Field(15_000, ge=1)
    stuck_after_ms: int = Field(300_000, ge=1)

    kafka_tls: bool = False
    kafka_ca: FilePath | None = None
    kafka_certificate: FilePath | None = None
    kafka_key: FilePath | None = None
    sasl_mechanism: (
        Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"] | None
    ) = None
    sasl_username: str = ""
    sasl_password: SecretStr = SecretStr("")
    oauth_token_url: str | None = None
    oauth_scope: str | None = None
    oauth_extensions: dict[str, str] = {}
    aws_region: str | None = None
    triton_tls: bool = False
    triton_ca: FilePath | None = None

    schema_registry: str | None = None
    schema_registry_username: str = ""
    schema_registry_password: SecretStr = SecretStr("")
    schema_registry_token: SecretStr = SecretStr("")
    schema_registry_ca: FilePath | None = None
    output_format: Literal["json", "avro", "protobuf"] = "json"

    http_host: str = "127.0.0.1"
    http_port: int | None = Field(None, ge=0, le=65535)
    api_token: SecretStr = SecretStr("")
    api_url: str = "http://127.0.0.1:8050"
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        file_values = tomllib.loads(SETTINGS_FILE.read_text("utf-8-sig")) if SETTINGS_FILE.exists() else {}
        return init_settings, env_settings, InitSettingsSource(settings_cls, file_values)

    def get_topic(self, name: str) -> str:
        """Return the configured topic for `name`, an unprefixed default such as `flow.scores`."""
        return self.topics.get(name, f"{self.prefix}.{name}")

    def get_state_topic(self, topology_name: str) -> str:
        """Return the changelog topic of `topology_name`."""
        return self.get_topic(f"{topology_name}.state")

    def get_repo_uri(self) -> str:
        """Return the `repo` setting. Raise `CityaheadError` if it is not set."""
        if self.repo is None:
            raise CityaheadError("no model repository: pass --repo, or set CITYAHEAD_REPO")
        return self.repo

    def create_sampler(self, job: Job) -> ExplanationSampler:
        """Return the sampler for the `explain` and `watch` settings. The default rate is that of `job`."""
        value = job.explanation_rate if self.explain is None else self.explain
        try:
            sample_rate = float({"all": 1, "none": 0}.get(str(value), value))
        except ValueError:
            sample_rate = -1
        if not 0 <= sample_rate <= 1:
            raise CityaheadError(f"--explain takes all, none or a fraction from 0 to 1, not {value!r}")
        return ExplanationSampler(sample_rate, frozenset(self.watch))


def load_settings(**flags: object) -> Settings:
    """Load and validate the settings. Each of `flags` that is not None overrides the other sources."""
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})  # type: ignore[arg-type]
    except ValidationError as error:  # Its message includes the value, which may be a secret.
        first_error = error.errors()[0]
        raise CityaheadError(f"setting {first_error['loc'][0]}: {first_error['msg']}") from None
    except tomllib.TOMLDecodeError as error:
        raise CityaheadError(f"{SETTINGS_FILE}: {error}") from None
    except SettingsError as error:
        raise CityaheadError(f"{error}: lists and tables are written as JSON in a variable") from None
