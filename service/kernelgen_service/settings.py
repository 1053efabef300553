"""Every setting of the service. Each is a flag of `kernelgen serve` and a KERNELGEN_* environment variable."""

import os
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, SecretStr, ValidationError, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from kernelgen_client.fetching.files import default_cache_dir
from kernelgen_client.fetching.trust import is_loopback
from kernelgen_client.loading.thread_count import usable_cpus

from .probe import DEFAULT_PORT


def _split(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _port(value: object) -> object:
    """For a service named kernelgen, Kubernetes sets KERNELGEN_PORT to its address, which is no setting of ours."""
    return DEFAULT_PORT if isinstance(value, str) and value.startswith("tcp://") else value


def _default_key_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "kernelgen", "signing.key")


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"{path} is not a file")
    return path


def _cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return usable_cpus()
    return os.cpu_count() or 1


Tokens = Annotated[list[SecretStr], NoDecode, BeforeValidator(_split)]
UserPath = Annotated[Path, AfterValidator(lambda path: Path(os.path.abspath(os.path.expanduser(path))))]
ExistingFile = Annotated[UserPath, AfterValidator(_existing)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="KERNELGEN_", env_ignore_empty=True, frozen=True)

    host: str = Field("127.0.0.1", min_length=1, description="the address to listen on")
    port: Annotated[int, BeforeValidator(_port)] = Field(DEFAULT_PORT, ge=0, le=65535, description="0 picks a free one")
    tls_cert: ExistingFile | None = Field(None, description="a PEM certificate chain, to serve HTTPS")
    tls_key: ExistingFile | None = Field(None, description="the certificate's private key")

    cache_dir: UserPath = Field(default_factory=lambda: Path(default_cache_dir()), description="on a local disk")
    cache_size: ByteSize = Field(
        ByteSize(1 << 30), gt=0, description="past this, the least recently used kernels are evicted"
    )
    redis_url: SecretStr | None = Field(None, description="a Redis or Valkey server that replicas share")
    max_age: int = Field(3600, ge=0, description="seconds for which clients use an answer before they ask again")

    key_file: UserPath = Field(default_factory=_default_key_file, description="the signing key; made if missing")
    signing_key: SecretStr | None = Field(None, description="the signing key itself, in place of the file")
    tokens: Tokens = Field([], description="bearer tokens that may fetch and build, separated by commas")
    write_tokens: Tokens = Field([], description="bearer tokens that may also report tuned schedules")
    allow_anonymous: bool = Field(False, description="let anyone fetch and build, even off loopback")

    workers: int = Field(default_factory=lambda: min(_cpus(), 4), ge=1, description="build processes")
    max_queue: int = Field(64, ge=0, description="builds that may wait for a worker")
    max_body: ByteSize = Field(ByteSize(64 << 10), gt=0, description="the largest request body")
    max_graph_body: ByteSize = Field(ByteSize(16 << 20), gt=0, description="the same, for a graph config")
    build_seconds: Seconds = Field(
        60, description="a build that takes longer is killed; a large model's plan gets more"
    )
    build_memory: ByteSize = Field(ByteSize(4 << 30), gt=0, description="the address space of one worker")

    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="debug logs every request")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not (is_loopback(self.host) or self.tokens or self.write_tokens or self.allow_anonymous):
            raise ValueError(f"{self.host} is not loopback: set KERNELGEN_TOKENS, or pass --allow-anonymous")
        if self.tls_key and not self.tls_cert:
            raise ValueError("--tls-key needs --tls-cert")
        return self


def flag_of(name: object) -> str:
    return f"--{name}".replace("_", "-")


def how_to_raise(name: str) -> str:
    """The advice for a request that exceeds this limit. It names the variable too, for an embedded service."""
    return f"to allow more, raise the service's {flag_of(name)} or KERNELGEN_{name.upper()}"


def read_settings(flags: Mapping[str, Any], variables: Container[str] = Settings.model_fields) -> Settings:
    """Take each setting from `flags`, else from the environment if it is in `variables`, else from its default.

    Raises a ValueError that names each flag or variable at fault.
    """
    fields = Settings.model_fields.items()
    defaults = {name: field.get_default(call_default_factory=True) for name, field in fields if name not in variables}
    try:
        return Settings(**{**defaults, **flags})
    except ValidationError as error:
        causes = []
        for problem in error.errors():
            sources = [flag_of(name) if name in flags else f"KERNELGEN_{name}".upper() for name in problem["loc"][:1]]
            causes.append(": ".join([*sources, problem["msg"].removeprefix("Value error, ")]))
        raise ValueError("; ".join(causes)) from None
