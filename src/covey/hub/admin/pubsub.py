"""Pub/sub between hub processes, over Redis or PostgreSQL. Every subscriber gets each message, including its
sender.
"""

import contextlib
import importlib.util
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple

from covey.config.extras import make_missing_extra_error
from covey.errors import CoveyError
from covey.hub.admin.presence import get_listener_name
from covey.hub.core.hub import Hub

# The payload limit of NOTIFY is 8,000 bytes.
MAX_MESSAGE_BYTES = 7900
_REDIS_STREAM_LENGTH = 10_000


class Connection(NamedTuple):
    """An open channel: a function that publishes, and the stream of received messages."""

    send: Callable[[bytes], Awaitable[object]]
    messages: AsyncGenerator[bytes]


Channel = Callable[[], contextlib.AbstractAsyncContextManager[Connection]]


def get_channels(hub: Hub) -> dict[str, Channel]:
    """Return the channels configured for `hub`, in order of preference."""
    topic, channels = get_listener_name(hub), dict[str, Channel]()
    if url := hub.settings.redis_url:
        _check_redis_url(url)
        channels["redis"] = lambda: _open_redis_channel(url, topic)
    if not hub.database.is_sqlite:
        channels["notify"] = lambda: _open_postgres_channel(hub.database.get_connect_arguments(), topic)
    return channels


@contextlib.asynccontextmanager
async def _open_postgres_channel(connect_arguments: dict[str, Any], topic: str) -> AsyncIterator[Connection]:
    """NOTIFY is sent after the commit: inside a transaction it would serialise all commits on one lock."""
    import psycopg

    connect_arguments["application_name"] = topic

    async def open_connection(stack: contextlib.AsyncExitStack) -> psycopg.AsyncConnection:
        connection = await psycopg.AsyncConnection.connect(autocommit=True, **connect_arguments)
        stack.push_async_callback(connection.close)
        return connection

    async def receive_messages() -> AsyncGenerator[bytes]:
        async with contextlib.aclosing(listener.notifies()) as notifications:
            async for notification in notifications:
                yield notification.payload.encode()

    async with contextlib.AsyncExitStack() as stack:
        listener, sender = await open_connection(stack), await open_connection(stack)
        await listener.execute(psycopg.sql.SQL("LISTEN {}").format(psycopg.sql.Identifier(topic)))
        # This connection writes no data.
        await sender.execute("SET synchronous_commit = off")
        yield Connection(
            lambda message: sender.execute("SELECT pg_notify(%s, %s)", (topic, message.decode())),
            receive_messages(),
        )


@contextlib.asynccontextmanager
async def _open_redis_channel(url: str, topic: str) -> AsyncIterator[Connection]:
    import redis.asyncio as redis
    from redis.asyncio.retry import Retry
    from redis.backoff import NoBackoff

    async def send_message(message: bytes) -> Any:
        return await client.xadd(topic, {"m": message}, maxlen=_REDIS_STREAM_LENGTH)

    async def receive_messages(last_id: bytes) -> AsyncGenerator[bytes]:
        while True:
            reply: Any = await client.xread({topic: last_id}, count=500, block=2000)
            for _, entries in reply:
                last_id = entries[-1][0]
                for _, fields in entries:
                    yield fields[b"m"]

    async with redis.Redis.from_url(url, retry=Retry(NoBackoff(), 0), protocol=2) as client:
        yield Connection(send_message, receive_messages(await send_message(b"")))


def _check_redis_url(url: str) -> None:
    if not importlib.util.find_spec("redis"):
        raise make_missing_extra_error("The redis_url setting", "redis")
    from redis.asyncio.connection import parse_url

    try:
        parse_url(url)
    except ValueError:
        raise CoveyError(
            "redis_url must be redis://HOST:PORT, rediss://HOST:PORT or unix://PATH.", code="invalid_setting"
        ) from None
