"""Conversations, through the tokenizer's chat template. Templates run in Jinja's sandbox."""

import datetime
import functools
import json
import os
import re
from typing import Any, NoReturn

from ..core.errors import UserError
from .tokenizers import HubTokenizer, Tokenizer

Messages = list[dict[str, Any]]


def check_messages(messages: Any) -> Messages:
    def is_message(item: Any) -> bool:
        has_role = isinstance(item, dict) and isinstance(item.get("role"), str)
        return has_role and (isinstance(item.get("content"), str) or bool(item.get("tool_calls")))

    if not (isinstance(messages, list) and messages and all(map(is_message, messages))):
        raise UserError(
            "messages must be a list of objects, each with a text 'role' and 'content'."
        )
    return messages


def render(tokenizer: Tokenizer, messages: Messages, add_generation_prompt: bool) -> str:
    source, tokens = None, {}
    if isinstance(tokenizer, HubTokenizer):
        source = tokenizer.hub_files().get("chat_template.jinja")
        source, tokens = source or tokenizer.settings.get("chat_template"), tokenizer.named_tokens
    if isinstance(source, list):
        source = {item["name"]: item["template"] for item in source}.get("default")
    if not source:
        raise UserError(
            "Rows of messages need a chat template, and this tokenizer has none. Use an "
            "instruction-tuned model's tokenizer, or rows of prompt and completion."
        )
    try:
        return _compile(source).render(
            messages=messages, add_generation_prompt=add_generation_prompt, **tokens
        )
    except Exception as error:  # A template is foreign code, and may raise anything.
        raise UserError(f"The chat template failed: {error}") from None


def render_with_answers(
    tokenizer: Tokenizer, messages: Messages
) -> tuple[str, list[tuple[int, int]]]:
    """The whole conversation, and where each assistant turn lies in it, its end marker included."""
    text = render(tokenizer, messages, add_generation_prompt=False)
    assert isinstance(tokenizer, HubTokenizer)
    marker = re.compile("|".join(map(re.escape, tokenizer.special_texts)) or "(?!)")
    spans = []
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or index == 0:
            continue
        before = render(tokenizer, messages[:index], add_generation_prompt=True)
        content = (message.get("content") or "").strip()
        start = len(before)
        if not text.startswith(before):
            # Some templates write earlier turns differently once a later one follows.
            parted = len(os.path.commonprefix([before, text]))  # noqa: RUF071
            asked = (messages[index - 1].get("content") or "").strip()
            after = parted + len(asked) if text.count(asked, 0, parted) < before.count(asked) else 0
            start = text.find(content, max(parted, after))
            if start < 0:
                raise UserError(f"The chat template does not keep the text of turn {index + 1}.")
        found = text.find(content, start)
        end = found + len(content) if found >= 0 else start
        ending = marker.search(text, end)
        if ending and (
            found < 0 or message.get("tool_calls") or not text[end : ending.start()].strip()
        ):
            end = ending.end()
        spans.append((start, end))
    return text, spans


@functools.cache
def _compile(source: str) -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    # Transformers' `generation` tag only marks text, so a true condition renders the same.
    source = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", source)
    return environment.from_string(re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", source))
