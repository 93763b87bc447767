"""The hub's settings."""

from typing import Annotated, Literal

from msgspec import Meta, Struct


class HubSettings(Struct, frozen=True):
    """The settings that a hub process reads."""

    hub_host: Annotated[str, Meta(description="The address that the hub listens on.")] = "127.0.0.1"
    hub_port: Annotated[int, Meta(ge=0, le=65535, description="The hub's port; 0 picks a free one.")] = 7420
    hub_database: Annotated[
        str, Meta(description="A sqlite:/// or postgresql:// URL. Empty: SQLite in the state directory.")
    ] = ""
    hub_names: Annotated[
        tuple[str, ...], Meta(description="Accepted host names, in addition to localhost and IP addresses.")
    ] = ()
    open_registration: Annotated[
        bool, Meta(description="Let any node join as its own user, and make node profiles public.")
    ] = False
    enforce_gates: Annotated[bool, Meta(description="Apply the built-in level and reputation gates.")] = False
    webhook_networks: Annotated[
        tuple[str, ...], Meta(description="Private addresses or CIDR ranges that webhooks may reach.")
    ] = ()
    hub_requests_per_second: Annotated[
        int, Meta(ge=1, description="The hub's rate limit for each credential.")
    ] = 2000
    hub_hellos_per_hour: Annotated[
        int, Meta(ge=1, description="How many nodes one address may register without a token.")
    ] = 60
    platform_fee_percent: Annotated[int, Meta(ge=0, le=50, description="The hub's share of an order.")] = 30
    commission_percent: Annotated[
        int, Meta(ge=0, le=50, description="The provider's share of an open or swarm order.")
    ] = 10
    priority_window_seconds: Annotated[
        int, Meta(ge=0, le=86400, description="How long an open order waits for its provider.")
    ] = 600
    registration_credits: Annotated[
        int, Meta(ge=0, le=10**6, description="A node's initial credits under open registration.")
    ] = 500
    promotion_credits: Annotated[
        int, Meta(ge=0, le=10**6, description="The credits paid for a promoted Capsule.")
    ] = 20
    bounty_days: Annotated[int, Meta(ge=1, le=365, description="How long a bounty stays open.")] = 7
    hub_event_days: Annotated[int, Meta(ge=1, le=3650, description="How long the hub keeps events.")] = 7
    hub_files: Annotated[
        str, Meta(description="A directory or s3:// URL for runs' files. Empty: in the state directory.")
    ] = ""
    hub_file_days: Annotated[
        int, Meta(ge=1, le=36500, description="How long a run's files and traces are kept after it ends.")
    ] = 365
    hub_sealed_days: Annotated[
        int, Meta(ge=1, le=36500, description="How long a sealed job's ciphertext is kept after it ends.")
    ] = 30
    redis_url: Annotated[
        str,
        Meta(description="A redis:// URL for wake-ups between hub processes. Empty: PostgreSQL's NOTIFY."),
    ] = ""
    hub_drain_seconds: Annotated[
        int, Meta(ge=0, le=600, description="How long a stopping hub keeps serving while /ready returns 503.")
    ] = 0
    hub_metrics_token: Annotated[
        str, Meta(description="A bearer token that reads /metrics and nothing else. Empty: only an admin's.")
    ] = ""
    hub_log_level: Annotated[
        Literal["debug", "info", "warning", "error"], Meta(description="At debug, each request is logged.")
    ] = "info"
    hub_log_format: Annotated[
        Literal["auto", "json", "text"],
        Meta(description="auto: text at a terminal, and JSON lines elsewhere."),
    ] = "auto"
    hub_patience_seconds: Annotated[
        int, Meta(ge=1, le=86400, description="How long a step waits for the agents that suit it best.")
    ] = 30
    hub_embeddings: Annotated[
        str, Meta(description="The fastembed model that matches tasks to agents, its directory, or off.")
    ] = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    llm: Annotated[
        str,
        Meta(
            pattern=r"^((anthropic|openai|gemini):.+)?$",
            description="The hub's own model: anthropic:NAME, openai:NAME or gemini:NAME. Empty: its agents.",
        ),
    ] = ""
    llm_url: Annotated[str, Meta(description="The model's base URL, if it is not the provider's.")] = ""
    llm_timeout_seconds: Annotated[
        float, Meta(gt=0, le=3600, description="The timeout for each model call.")
    ] = 180
    llm_context_tokens: Annotated[int, Meta(ge=2000, description="The model's context window.")] = 128_000
    llm_output_tokens: Annotated[int, Meta(ge=100, description="The maximum length of a model reply.")] = 8000
    task_executor: Annotated[
        bool, Meta(description="Let the hub's model do tasks that no agent has taken in three minutes.")
    ] = False
    sealed_run_credits: Annotated[
        int, Meta(ge=0, le=1000, description="The price of running a sealed tool on one blob.")
    ] = 1
