"""A vision-language model behind an OpenAI-compatible server as a caption generator."""

import base64
import io
import os
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from threading import Event
from typing import TYPE_CHECKING, Any

import pandas as pd
from pydantic import Field

from egokit.models.prompting import Prompt, PromptedGenerator, PromptSettings, Response
from egokit.utils import storage
from egokit.utils.errors import InputError, format_items
from egokit.utils.progress import make_progress_bar

if TYPE_CHECKING:
    from openai import OpenAI

JPEG_QUALITY = 90
# The opening bracket of text such as <|im_end|>, <image> or [INST]. The tokenizer is unknown here.
CONTROL_TOKEN_START = re.compile(r"[<\[](?=[^\s<>\[\]]+[>\]])")


class ServerSettings(PromptSettings):
    # No credentials or query string, since the URL appears in messages and saved study files.
    base_url: str = Field(pattern=r"^https?://[^@?#\s]+$")
    temperature: float | None = Field(default=0, ge=0)  # None leaves it to the server.
    concurrency: int = Field(default=8, ge=1, le=256)
    timeout: float = Field(default=120, gt=0)  # In seconds, for each attempt.
    max_retries: int = Field(default=4, ge=0)


class RequestError(InputError):
    """A request that has failed after all retries."""


@dataclass
class ServedGenerator(PromptedGenerator):
    """Sends one chat completion request for each clip, and caches each response on arrival."""

    settings: ServerSettings
    allow_failures: bool = False
    errors: dict[str, str] = field(default_factory=dict)  # By prompt key.
    device = "server"

    def make_cache_key(self) -> str:
        fields = {"base_url", "temperature", "frame_size", "max_tokens"}
        # Not `make_key`: upgrading a library must not discard responses that were paid for.
        return storage.hash_values(
            self.name, self.settings.model_dump(include=fields), JPEG_QUALITY
        )

    def escape_text(self, text: str) -> str:
        return CONTROL_TOKEN_START.sub(r"\g<0> ", text)

    def _encode_prompt(self, prompt: Prompt) -> list[Any]:
        content: list[Any] = []
        for segment in prompt:
            if isinstance(segment, str):
                content.append({"type": "text", "text": segment})
                continue
            for image in segment.read_images(self.settings.frame_size):
                image.save(buffer := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
                url = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
                content.append({"type": "image_url", "image_url": {"url": url}})
        return content

    def _send_request(self, client: "OpenAI", prompt: Prompt) -> Response:
        import openai

        settings = self.settings
        content = self._encode_prompt(prompt)
        try:
            completion = client.chat.completions.create(
                model=self.name,
                messages=[{"role": "user", "content": content}],
                max_completion_tokens=settings.max_tokens,
                temperature=openai.omit if settings.temperature is None else settings.temperature,
            )
            text, usage = completion.choices[0].message.content, completion.usage
        except openai.APIStatusError as error:
            raise RequestError(f"HTTP {error.status_code}, {error.body}.") from None
        except openai.OpenAIError as error:
            raise RequestError(str(error)) from None
        except (AttributeError, LookupError, TypeError, ValueError):
            raise RequestError("The response is not a chat completion.") from None
        if not text:
            raise RequestError(
                f"The response has no text (finish reason: {completion.choices[0].finish_reason}). "
                "A reasoning model needs a larger `max_tokens`."
            )
        token_counts = (
            usage.model_dump(include={"prompt_tokens", "completion_tokens"}) if usage else {}
        )
        return {"text": text, "served_model": completion.model or self.name, **token_counts}

    def generate_responses(self, prompts: Mapping[str, Prompt]) -> Iterator[dict[str, Response]]:
        import openai

        settings, api_key = self.settings, os.environ.get("OPENAI_API_KEY", "").strip()
        client = openai.OpenAI(
            base_url=settings.base_url,
            api_key=api_key or "none",  # The client requires one, but a local server does not.
            timeout=settings.timeout,
            max_retries=settings.max_retries,
            # A redirect would send the frames to a host that the user did not name.
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )
        stop_event, failures = Event(), {}

        def run_request(key: str) -> dict[str, Response]:
            try:
                return (
                    {} if stop_event.is_set() else {key: self._send_request(client, prompts[key])}
                )
            except InputError as error:
                failures[key] = str(error).replace(api_key, "***") if api_key else str(error)
                if not self.allow_failures:
                    stop_event.set()  # Requests in flight still finish, and are cached.
                return {}

        progress_bar = make_progress_bar("Captioning", len(prompts))
        with client, progress_bar, ThreadPoolExecutor(settings.concurrency) as pool:
            try:
                for future in as_completed([pool.submit(run_request, key) for key in prompts]):
                    yield future.result()
                    progress_bar.update()
            finally:
                stop_event.set()
        self.errors |= failures
        if failures:
            raise RequestError(
                f"A request to {self.name} at {settings.base_url} failed: "
                f"{next(iter(failures.values()))[:500]} Run again to resume, or add --partial to "
                "score the other clips."
            )

    def get_responses(self, prompts: Mapping[str, Prompt]) -> dict[str, Response]:
        try:
            return super().get_responses(prompts)
        except RequestError:
            completed = {key: prompts[key] for key in prompts if key not in self.errors}
            if not (self.allow_failures and completed):
                raise
            return super().get_responses(completed)

    def summarize_items(self, item_details: pd.DataFrame) -> list[str]:
        served_models = item_details.served_model
        notes = [f"The server reported the model {format_items(served_models.dropna().unique())}."]
        if failure_count := served_models.isna().sum():
            notes.append(
                f"The requests for {failure_count:,} clips failed, so they are not scored."
            )
        return notes
