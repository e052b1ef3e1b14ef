"""Keeps a sequence to a JSON schema or a grammar: llguidance tells which tokens may come next."""

import functools
import json
from typing import Any

import numpy as np

from ..core.errors import UserError
from ..data.text.tokenizers import HubTokenizer, Tokenizer

# With free white space, a model may write nothing else until its length limit.
_FORM = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance follows references by recursion, and a few thousand would overflow its stack.
_MAX_OBJECTS = 1000
_MAX_CHARACTERS = 120_000
_EXACT = {"lenient": False, "coerce_one_of": False}


class Grammar:
    """One sequence's place in the grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def copy(self) -> Grammar:
        return Grammar(self._matcher.deep_copy())

    def allowed(self) -> np.ndarray:
        """A bit for each token, the lowest first."""
        return np.frombuffer(self._matcher.compute_bitmask(), np.uint8)

    def advance(self, token: int) -> bool:
        """Returns whether nothing can follow."""
        self._matcher.consume_token(token)
        return self._matcher.is_stopped()

    @property
    def error(self) -> str:
        reason = self._matcher.get_error().partition("\n")[0]
        return reason and f"The JSON schema cannot be followed: {reason:.300}"


def grammar_for(schema: dict[str, Any] | str, tokenizer: Tokenizer) -> Grammar:
    return compile_grammar(f"start: {json_rule(read_schema(schema))}", tokenizer)


def read_schema(schema: dict[str, Any] | str) -> dict[str, Any]:
    """Refuses one that is too large."""
    try:
        text, objects = schema if isinstance(schema, str) else json.dumps(schema), list[Any]()
        json.loads(text, object_hook=objects.append)
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"json_schema must be a JSON object: {error}") from None
    if not isinstance(content, dict):
        raise UserError("json_schema must be a JSON object.")
    if len(objects) > _MAX_OBJECTS or len(text) > _MAX_CHARACTERS:
        raise UserError(
            f"The JSON schema has {len(objects):,} objects and {len(text):,} characters; "
            f"the limits are {_MAX_OBJECTS:,} and {_MAX_CHARACTERS:,}."
        )
    return content


def json_rule(schema: dict[str, Any], **form: str) -> str:
    """JSON that follows `schema`, in llguidance's dialect of Lark."""
    own = schema.get("x-guidance")
    options = _FORM | form | (own if isinstance(own, dict) else {}) | _EXACT
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def compile_grammar(lark: str, tokenizer: Tokenizer) -> Grammar:
    tokens, library = vocabulary(tokenizer), _library()
    limits = library.LLParserLimits(verbose_errors=False)
    source = library.LLMatcher.grammar_from_lark(lark)
    grammar = Grammar(library.LLMatcher(tokens, source, log_level=0, limits=limits))
    grammar.allowed()
    if grammar.error:
        raise UserError(grammar.error)
    return grammar


@functools.lru_cache(maxsize=4)
def vocabulary(tokenizer: Tokenizer) -> Any:
    """The tokenizer as llguidance knows it. One without an EOS gets one that is never sampled."""
    library = _library()
    if isinstance(tokenizer, HubTokenizer):
        text, endings = tokenizer.hub_files()["tokenizer.json"], list(tokenizer.eos_ids)
        if not endings:
            import tokenizers

            extended = tokenizers.Tokenizer.from_str(text)
            extended.add_special_tokens(["<|no end of text|>"])
            text, endings = extended.to_str(), [tokenizer.vocab_size]
        try:
            return library.LLTokenizer(text, max(tokenizer.vocab_size, max(endings) + 1), endings)
        except ValueError as error:
            raise UserError(f"llguidance cannot read this tokenizer: {error}") from None
    return library.LLTokenizer(library.TokenizerWrapper(_Pieces(tokenizer)))


class _Pieces:
    """The byte or the character tokenizer, in the form that `TokenizerWrapper` reads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        characters = tokenizer.spec.get("characters", "")
        pieces = [c.encode() for c in characters] or [bytes([byte]) for byte in range(256)]
        self.tokens = [*pieces, b"<|endoftext|>"]
        self.bos_token_id, self.eos_token_id = None, len(pieces)
        self.special_token_ids = [len(pieces)]
        self._ids = {piece: token for token, piece in enumerate(pieces)}
        self._by_character = bool(characters)

    def __call__(self, text: bytes) -> list[int]:
        if not self._by_character:
            return list(text)
        pieces = (character.encode() for character in text.decode())
        return [self._ids[piece] for piece in pieces if piece in self._ids]


def _library() -> Any:
    try:
        import llguidance
    except ImportError:
        raise UserError(
            "json_schema needs meshloop's 'serve' extra: pip install '.[serve]'."
        ) from None
    return llguidance
