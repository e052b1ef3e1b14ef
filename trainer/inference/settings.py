"""The knobs of decoding. Experiments inherit both classes; a request may override the first."""

import copy
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from ..config.knobs import Files, Knobs
from ..config.values import Count, Natural, Range, Texts
from ..core.errors import UserError

MAX_TOP_LOGPROBS = 32


class Sampling(Knobs):
    """How tokens are chosen, and when a sequence ends."""

    max_new_tokens: Natural = 256
    """The most tokens to generate for a prompt."""
    min_new_tokens: Natural = 0
    """No EOS is chosen before this many tokens."""
    temperature: Annotated[float, Range(0, 1e6)] = 0.0
    """Divides the logits before sampling. 0 takes the likeliest token."""
    top_k: Annotated[int, Range(0, 2**30)] | None = None
    """Samples among this many of the likeliest tokens."""
    top_p: Annotated[float, Range(above=0, most=1)] | None = None
    """Samples among the likeliest tokens that together have this probability."""
    min_p: Annotated[float, Range(0, 1)] = 0.0
    """Samples among tokens with at least this share of the likeliest one's probability."""
    repetition_penalty: Annotated[float, Range(1e-3, 1e3)] = 1.0
    """Above 1, it makes tokens of the prompt and the output less likely."""
    frequency_penalty: Annotated[float, Range(-1e3, 1e3)] = 0.0
    """Is taken off a token's logit for each time that it was generated."""
    presence_penalty: Annotated[float, Range(-1e3, 1e3)] = 0.0
    """Is taken off a token's logit once it has been generated."""
    banned_tokens: list[Natural] = []
    """Ids that are never generated."""
    eos_ids: list[Natural] | None = None
    """Ids that end an output. None takes the tokenizer's."""
    ignore_eos: bool = False
    """Goes on past an EOS."""
    stop: Texts | None = None
    """Text that ends an output, and is left out of it."""
    json_schema: dict[str, Any] | str | None = None
    """A schema that the output must follow."""
    logprobs: bool = False
    """Adds each generated token's log-probability to the output."""
    logprobs_as_sampled: bool = False
    """Takes `logprobs` after the temperature, penalties and cut-offs, not from the model itself."""
    prompt_logprobs: bool = False
    """Adds each prompt token's log-probability to the output."""
    top_logprobs: Annotated[int, Range(0, MAX_TOP_LOGPROBS)] = 0
    """Adds this many of the likeliest tokens in each place."""
    num_samples: Annotated[int, Range(1, 1024)] = 1
    """Outputs for each prompt."""
    num_beams: Annotated[int, Range(1, MAX_TOP_LOGPROBS // 2)] = 1
    """Above 1, the width of a beam search."""
    length_penalty: Annotated[float, Range(-10, 10)] = 1.0
    """A beam's score is divided by its length to this power."""

    def but(self, **changes: Any) -> Self:
        """A shallow copy with these changes. It is made for each request, so it has to be cheap."""
        changed = copy.copy(self)
        changed._overridden = set()
        for name, value in changes.items():
            setattr(changed, name, value)
        return changed

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def check_sampling(self, vocab_size: int) -> None:
        """Refuses what no single knob's type rules out."""
        if self.min_new_tokens > self.max_new_tokens:
            raise UserError(
                f"min_new_tokens ({self.min_new_tokens}) "
                f"exceeds max_new_tokens ({self.max_new_tokens})."
            )
        if self.logprobs_as_sampled and not self.logprobs:
            raise UserError("logprobs_as_sampled has no effect without logprobs=true.")
        if "" in self.stop_strings:
            raise UserError("stop cannot hold an empty string.")
        named = {*self.banned_tokens, *(self.eos_ids or ())}
        if named and max(named) >= vocab_size:
            raise UserError(f"The token {max(named)} is outside the vocabulary of {vocab_size}.")
        barred_endings = (self.eos_ids or ()) if self.min_new_tokens else ()
        if len({*self.banned_tokens, *barred_endings}) == vocab_size:
            raise UserError(f"banned_tokens leaves none of the {vocab_size} tokens to choose.")
        if self.num_beams > 1:
            self.require_defaults("Beam search", _NOT_WITH_BEAMS)
        if self.json_schema is not None:
            self.require_defaults("A JSON schema", ("stop", "min_new_tokens", "banned_tokens"))

    def require_defaults(self, feature: str, names: tuple[str, ...]) -> None:
        for name in names:
            value, default = getattr(self, name), getattr(Sampling, name)
            if value != default and (value or default):
                raise UserError(f"{feature} needs {name}={default}, not {value!r:.80}.")


_NOT_WITH_BEAMS = (
    "temperature",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "stop",
    "json_schema",
    "num_samples",
    "prompt_logprobs",
    "top_logprobs",
    "logprobs_as_sampled",
)


class EngineSettings(Knobs):
    """The sizes and dtypes of a decode engine."""

    decode_slots: Annotated[int, Range(1, 4096)] = 64
    """Sequences that an engine decodes at once."""
    page_size: Annotated[int, Range(1, 4096)] = 16
    """Tokens in a page of the cache."""
    num_pages: Count | None = None
    """The size of the cache. None is enough for all slots, as far as memory allows."""
    decode_context: Annotated[int, Range(2)] | None = None
    """The most tokens in a prompt and its output. None is the model's context."""
    kv_cache_dtype: Literal["auto", "float32", "bfloat16", "int8", "int8_static"] = "auto"
    """How the cache holds keys and values. auto follows `dtype`."""
    weight_dtype: Literal["auto", "float32", "bfloat16", "int8"] = "auto"
    """How the engine holds matrices. auto follows the model."""
    calibration_files: Files = "pydoc:train"
    """The text from which `kv_cache_dtype=int8_static` takes its scales."""
    prefill_tokens: Count | None = None
    """The most prompt tokens between two decoding steps."""
    prefix_cache: bool = True
    """Lets prompts that start alike share pages."""
    speculative_tokens: Annotated[int, Range(0, 16)] = 0
    """Drafts this many tokens from earlier text. The output is unchanged."""


def values_of(knobs: type[Knobs], holder: Knobs) -> Mapping[str, Any]:
    """The values that `holder`, such as an experiment, has for the knobs of `knobs`."""
    return {name: getattr(holder, name) for name in knobs.knobs() if name in holder.knobs()}
