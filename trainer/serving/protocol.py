"""The fields of OpenAI's requests, and their translation into the generator's rows.

A field that is not listed is refused, and so is a value that would need what the engine lacks.
"""

import re
import secrets
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from ..core.protocols import Record
from ..data.text.call_syntax import FUNCTION_NAME

MAX_CHOICES = 256
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Top = Annotated[int, Field(ge=0, le=20)]
_Length = Annotated[int, Field(ge=0, le=2**30)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Name = Annotated[str, Field(pattern=f"^{FUNCTION_NAME}$")]
_MAX_TOOLS = 512
_SAME_NAMES = {"temperature", "top_p", "top_k", "min_p", "stop", "ignore_eos"} | {
    f"{kind}_penalty" for kind in ("frequency", "presence", "repetition")
}


class Refusal(Exception):
    """An error that the server returns in OpenAI's format."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _without_nulls(given: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if value is not None}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, given: Any) -> Any:
        return _without_nulls(given) if isinstance(given, dict) else given


class _StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class _Schema(_Strict):
    content: dict[str, Any] = Field(alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True


class _Format(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    def as_schema(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise Refusal(400, "json_schema goes with the type json_schema.", "response_format")
        if self.json_schema:
            return self.json_schema.content
        return {"type": "object"} if self.type == "json_object" else None


class ApiRequest(_Strict):
    """The fields that completions and chat requests share."""

    is_chat: ClassVar[bool]

    model: str | None = None
    max_tokens: _Length | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    logit_bias: Annotated[dict[str, float], Field(max_length=1024)] = {}
    response_format: _Format | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    # These say who asks, or how OpenAI bills and routes a request. None can change the answer.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""
    service_tier: str = ""

    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: _Length | None = None
    ignore_eos: bool | None = None

    @classmethod
    def read(cls, content: Any) -> Self:
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            fault = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
            name = str(fault["loc"][0])[:80] if fault["loc"] else None
            reason = "not supported" if fault["type"] == "extra_forbidden" else fault["msg"]
            reason = reason.removeprefix("Value error, ")
            place = ".".join(
                str(part) for part in fault["loc"] if re.fullmatch(r"[^\W_]\w*", str(part))
            )
            raise Refusal(400, f"{place or name or 'The body':.200}: {reason}.", name) from None

    def prompts(self) -> list[Record]:
        raise NotImplementedError

    def settings(self) -> Record:
        """The request's sampling knobs. None leaves a knob at the server's default."""
        if not all(
            key.isdecimal() and len(key) < 10 and bias in (0, -100)
            for key, bias in self.logit_bias.items()
        ):
            raise Refusal(
                400, "logit_bias takes token ids with -100, which bans them, or 0.", "logit_bias"
            )
        settings = self.model_dump(include=_SAME_NAMES) | {
            "num_samples": self.n,
            "max_new_tokens": self.max_tokens,
            "min_new_tokens": self.min_tokens,
            "banned_tokens": [int(key) for key, bias in self.logit_bias.items() if bias] or None,
            "json_schema": self.response_format.as_schema() if self.response_format else None,
        }
        return settings | ({"top_p": 1e-9} if self.top_p == 0 else {})

    def seed_value(self) -> int:
        return secrets.randbits(64) if self.seed is None else self.seed % 2**64


class Completion(ApiRequest):
    """A request to /v1/completions."""

    is_chat = False

    prompt: str | list[int] | list[str] | list[list[int]]
    echo: bool = False
    logprobs: _Top | None = None
    best_of: int | None = None
    suffix: Literal[""] = ""

    def prompts(self) -> list[Record]:
        is_one = not self.prompt or isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        prompts: Any = [self.prompt] if is_one else self.prompt
        if len(prompts) * self.n > MAX_CHOICES:
            raise Refusal(
                400, f"A request may have {MAX_CHOICES} choices: its prompts times n.", "prompt"
            )
        return [{"prompt": prompt} for prompt in prompts]

    def settings(self) -> Record:
        if self.best_of not in (None, self.n):
            raise Refusal(400, "best_of is not supported, unless it equals n.", "best_of")
        scores = self.logprobs is not None
        return super().settings() | {
            "logprobs": scores,
            "top_logprobs": self.logprobs or 0,
            "prompt_logprobs": scores and self.echo,
        }


class _TextPart(_Strict):
    type: Literal["text"]
    text: str


class _Function(_Strict):
    name: _Name
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class _Tool(_Strict):
    type: Literal["function"]
    function: _Function


def _as_given(tool: dict[str, Any]) -> dict[str, Any]:
    """Templates print a tool whole, so its keys keep the caller's order."""
    _Tool.model_validate(tool)
    return _without_nulls(tool) | {"function": _without_nulls(tool["function"])}


class _Named(_Strict):
    name: str


class _NamedChoice(_Strict):
    type: Literal["function"]
    function: _Named


class _Called(_Named):
    arguments: str
    parsed_arguments: Any = None
    """What the client's `parse` made of `arguments`."""


class _ToolCall(_Strict):
    id: str
    type: Literal["function"] = "function"
    function: _Called
    index: int = 0
    """Left over from the client's reading of a stream."""


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] = []
    tool_calls: Annotated[list[_ToolCall], Field(max_length=_MAX_TOOLS)] = []
    tool_call_id: str | None = None
    parsed: Any = None
    """What the client's `parse` made of `content`."""

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only the assistant has tool_calls")
        if (self.tool_call_id is None) == (self.role == "tool"):
            raise ValueError("the role 'tool' needs a tool_call_id, and no other takes one")
        return self

    def for_template(self) -> Record:
        unused: Any = {"index": True, "function": {"parsed_arguments"}}
        message = self.model_dump(include={"content", "name", "reasoning_content", "tool_call_id"})
        message["tool_calls"] = [call.model_dump(exclude=unused) for call in self.tool_calls]
        return {"role": "system" if self.role == "developer" else self.role, **message}


class Chat(ApiRequest):
    """A request to /v1/chat/completions."""

    is_chat = True

    messages: Annotated[list[_Message], Field(min_length=1, max_length=4096)]
    max_completion_tokens: _Length | None = None
    logprobs: bool = False
    top_logprobs: _Top = 0
    tools: Annotated[
        list[Annotated[dict[str, Any], AfterValidator(_as_given)]], Field(max_length=_MAX_TOOLS)
    ] = []
    tool_choice: Literal["none", "auto", "required"] | _NamedChoice = "auto"
    parallel_tool_calls: bool = True
    modalities: list[Literal["text"]] = []
    chat_template_kwargs: dict[str, Any] = {}
    store: Literal[False] = False
    metadata: dict[str, str] = {}

    def prompts(self) -> list[Record]:
        messages = [message.for_template() for message in self.messages]
        return [{"messages": messages, "chat_template_kwargs": self.chat_template_kwargs}]

    def functions(self) -> list[Record]:
        """The functions that the model may call."""
        offered = {tool["function"]["name"]: tool["function"] for tool in self.tools}
        if len(offered) < len(self.tools):
            raise Refusal(400, "Two tools have the same name.", "tools")
        if isinstance(self.tool_choice, _NamedChoice):
            if (name := self.tool_choice.function.name) not in offered:
                message = f"tool_choice names '{name:.200}', which is not among the tools."
                raise Refusal(400, message, "tool_choice")
            return [offered[name]]
        if self.tool_choice == "required" and not offered:
            raise Refusal(400, "tool_choice 'required' needs tools.", "tool_choice")
        return [] if self.tool_choice == "none" else list(offered.values())

    def settings(self) -> Record:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise Refusal(400, "max_tokens and max_completion_tokens differ.", "max_tokens")
        return super().settings() | {
            "max_new_tokens": next(iter(limits), None),
            "logprobs": self.logprobs,
            "top_logprobs": self.top_logprobs,
            "prompt_logprobs": False,
        }
