"""The `api.*` settings."""

from dataclasses import dataclass
from pathlib import Path

from gnusnode.base.config_field import setting
from gnusnode.base.constants import DEFAULT_TENANT


@dataclass(frozen=True)
class ApiSettings:
    """The `[api]` table."""

    socket: Path | None = setting(
        None, "Another path for the socket. The home links to it.", restart=True
    )
    group: str | None = setting(None, "A group whose members may use the socket too.", restart=True)
    port: int | None = setting(
        None, "Also listen on this TCP port; 0 picks a free one.", 0, 65535, restart=True
    )
    host: str = setting(
        "127.0.0.1", "The address for `api.port`. Any but loopback needs API keys.", restart=True
    )
    tenant: str = setting(DEFAULT_TENANT, "The tenant of a request that has no API key.")
    require_key: bool = setting(False, "Refuse requests that have no API key, on the socket too.")
    aliases: tuple[str, ...] = setting(
        ("*",), "More names for the model; `*` matches any text.", manifest=True
    )
    max_tokens: int = setting(1024, "Default limit on a chat answer's tokens.", 1, manifest=True)
    parallel_tool_calls: bool | None = setting(
        None,
        "Allow several tool calls by default. Unset, the model's format decides.",
        manifest=True,
    )
    embedding_model: str | None = setting(None, "The model for embeddings, such as `all-minilm`.")
    allowed_origins: tuple[str, ...] = setting((), "Origins of web pages that may use the port.")
    allowed_hosts: tuple[str, ...] = setting(
        (), "More names by which clients reach a loopback port, such as `host.docker.internal`."
    )
    deadline_s: float = setting(
        300.0, "Seconds that a request may take, queueing included.", 0.01, manifest=True
    )
    fleet_metrics: bool = setting(False, "Give every device's figures in /metrics, as on a hub.")
    metrics_file: Path | None = setting(None, "A file to write /metrics to, for node_exporter.")
    metrics_file_s: float = setting(60.0, "Seconds between writes of `api.metrics_file`.", 0.1)
