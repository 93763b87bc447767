"""The client for the configured LLM provider. Only this module imports the `llm` extra."""

import asyncio
import os
from typing import Any

from msgspec import Struct

from covey.config.hub_settings import HubSettings

os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")
os.environ.setdefault("PYDANTIC_AI_NO_BANNER", "1")

from pydantic_ai import ModelRequest
from pydantic_ai.direct import model_request
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings

_MAX_SCHEMA_LIMITS = {"maxLength": 500}
"""llama.cpp unrolls a string's length into its grammar, and drops the grammar if it is too long."""
_MAX_GEMINI_SCHEMA_LIMITS = _MAX_SCHEMA_LIMITS | {"maxItems": 0}
"""Gemini multiplies the sizes of nested arrays, and answers a schema with too many states with a bare 400."""


class Completion(Struct, frozen=True):
    """The text and token usage of one LLM call."""

    text: str
    input_tokens: int
    output_tokens: int
    is_truncated: bool


class LlmClient:
    """A client for one model. SDK retries are disabled, because job retries survive a restart."""

    def __init__(self, settings: HubSettings, api_key: str) -> None:
        self._timeout = settings.llm_timeout_seconds
        provider_name, _, model_name = settings.llm.partition(":")
        self._model = _create_model(provider_name, model_name, settings.llm_url or None, api_key)
        self._max_limits = _MAX_GEMINI_SCHEMA_LIMITS if provider_name == "gemini" else _MAX_SCHEMA_LIMITS

    async def request_completion(
        self, prompt: str, schema: dict[str, Any] | None, max_tokens: int, *, may_think: bool
    ) -> Completion:
        """Send `prompt`, with `schema` as the output format if the model supports one.

        Thinking counts against `max_tokens`. Without `may_think`, it is reduced as far as the model allows.
        """
        model_settings = ModelSettings(max_tokens=max_tokens, timeout=self._timeout)
        if not may_think:
            model_settings["thinking"] = False
        parameters = ModelRequestParameters()
        if schema and self._model.profile.get("supports_json_schema_output"):
            output_object = OutputObjectDefinition(_strip_limits(schema, self._max_limits), name="result")
            parameters = ModelRequestParameters(output_mode="native", output_object=output_object)
        async with asyncio.timeout(self._timeout):
            reply = await model_request(
                self._model,
                [ModelRequest.user_text_prompt(prompt)],
                model_settings=model_settings,
                model_request_parameters=parameters,
            )
        usage = reply.usage
        return Completion(
            reply.text or "", usage.input_tokens, usage.output_tokens, reply.finish_reason == "length"
        )

    async def close(self) -> None:
        # Every provider's model has a `client`, but `Model` does not declare it.
        client = getattr(self._model, "client")  # noqa: B009
        await (client.aio.aclose() if hasattr(client, "aio") else client.close())


def _strip_limits(schema: Any, max_limits: dict[str, int]) -> Any:
    """Remove each keyword of `schema` whose value exceeds its entry in `max_limits`.

    The limits stay in the prompt, and the hub still checks them.
    """
    if isinstance(schema, list):
        return [_strip_limits(item, max_limits) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _strip_limits(value, max_limits)
        for key, value in schema.items()
        if not (isinstance(value, int) and value > max_limits.get(key, value))
    }


def _create_model(provider_name: str, model_name: str, url: str | None, api_key: str) -> Model:
    if provider_name == "anthropic":
        from anthropic import AsyncAnthropic
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        client = AsyncAnthropic(api_key=api_key, base_url=url, max_retries=0)
        return AnthropicModel(model_name, provider=AnthropicProvider(anthropic_client=client))
    if provider_name == "gemini":
        from google.genai import Client
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider

        gemini = Client(vertexai=False, api_key=api_key, http_options={"base_url": url})
        return GoogleModel(model_name, provider=GoogleProvider(client=gemini))
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(openai_client=AsyncOpenAI(api_key=api_key, base_url=url, max_retries=0))
    return OpenAIChatModel(model_name, provider=provider)
