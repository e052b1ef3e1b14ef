"""Text to token ids and back. Each tokenizer is built from a JSON `spec` that checkpoints store."""

import abc
import copy
import functools
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ...core import console, files
from ...core.errors import UserError

Spec = dict[str, Any]
TextRange = tuple[int, int]
"""A start and an end, in characters."""
_END = "<|endoftext|>"
_MAX_BPE_CHARACTERS = 2**28
_ANCHOR = "\U0010fffd\U0010fffd"


class Tokenizer(abc.ABC):
    """The interface of all tokenizers."""

    vocab_size: int
    eos_ids: tuple[int, ...] = ()
    """Tokens that end decoding. Training ends each example with the first."""
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    """The tokens that the tokenizer puts around a text by default, such as BOS."""
    chat_template: Any = None

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.new_tokens = range(*spec.get("new_tokens", [0]))
        """The ids that were added to a published tokenizer."""
        self.trained_tokens: tuple[int, ...] = tuple(spec.get("trained_tokens", ()))
        """Those, and others that the published model may never have been trained on."""

    @abc.abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Adds neither `prefix` nor `suffix`."""

    @abc.abstractmethod
    def encode_with_offsets(self, texts: Sequence[str]) -> list[tuple[list[int], np.ndarray]]:
        """Also gives each token's start and end in the text, in characters."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Leaves out special tokens. An incomplete character becomes U+FFFD."""

    @abc.abstractmethod
    def hub_files(self) -> dict[str, str]:
        """This tokenizer as the files of a Hugging Face folder."""

    def spell(self, ids: Sequence[int]) -> str:
        """As `decode`, but with the special tokens."""
        return self.decode(ids)

    def with_variables(self, variables: Mapping[str, Any]) -> Self:
        """A copy whose chat template gets these, unless a row has its own."""
        changed = copy.copy(self)
        changed.spec = self.spec | {"variables": dict(variables)}
        vars(changed).pop("fingerprint", None)
        return changed

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_chat(self, text: str, literal: Sequence[TextRange]) -> tuple[list[int], np.ndarray]:
        """With offsets. A control token that is spelt in a `literal` span is encoded as text."""
        return self.encode_with_offsets([text])[0]

    def special_ids(self, texts: Iterable[str]) -> dict[int, str]:
        """The special tokens that these texts spell, which `decode` leaves out."""
        return {}

    def missing_prefix(self, ids: Sequence[int]) -> tuple[int, ...]:
        """A text that spells out its BOS gets no second one."""
        return () if tuple(ids[: len(self.prefix)]) == self.prefix else self.prefix

    @functools.cached_property
    def fingerprint(self) -> str:
        return files.digest(self.spec)


class ByteTokenizer(Tokenizer):
    """A token for each UTF-8 byte, and one for the end of a text."""

    vocab_size = 257
    eos_ids = (256,)

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [list(text.encode()) for text in texts]

    def encode_with_offsets(self, texts: Sequence[str]) -> list[tuple[list[int], np.ndarray]]:
        def offsets(ids: list[int]) -> np.ndarray:
            ends = np.cumsum(np.array(ids, np.uint8) & 0xC0 != 0x80)
            return np.stack([ends - 1, ends], axis=1)

        return [(ids, offsets(ids)) for ids in self.encode_batch(texts)]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(token for token in ids if token < 256).decode(errors="replace")

    def spell(self, ids: Sequence[int]) -> str:
        parts = (bytes([token]) if token < 256 else _END.encode() for token in ids)
        return b"".join(parts).decode(errors="replace")

    def hub_files(self) -> dict[str, str]:
        from tokenizers import decoders

        vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
        return _as_hub_files(vocabulary, decoders.ByteFallback(), eos=_END)


class CharTokenizer(Tokenizer):
    """A token for each character of the training text."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._characters = spec["characters"]
        self._ids = {character: index for index, character in enumerate(self._characters)}
        self.vocab_size = len(self._characters)

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        try:
            return [list(map(self._ids.__getitem__, text)) for text in texts]
        except KeyError as error:
            raise UserError(
                f"The character {error} is not among the {self.vocab_size} that this model's "
                "tokenizer knows. A model trained with tokenizer=byte takes any text."
            ) from None

    def encode_with_offsets(self, texts: Sequence[str]) -> list[tuple[list[int], np.ndarray]]:
        return [(ids, np.arange(len(ids))[:, None] + [0, 1]) for ids in self.encode_batch(texts)]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self._characters[token] for token in ids)

    def hub_files(self) -> dict[str, str]:
        from tokenizers import decoders

        return _as_hub_files(self._ids, decoders.Fuse())


class HubTokenizer(Tokenizer):
    """A `tokenizer.json`, taken as it is, with its settings."""

    def __init__(self, spec: Spec) -> None:
        import tokenizers

        super().__init__(spec)
        try:
            self._core = tokenizers.Tokenizer.from_str(spec["files"]["tokenizer.json"])
        except Exception as error:  # The library raises nothing more specific.
            raise UserError(f"tokenizer.json cannot be read: {error}") from None
        self._core.no_truncation()
        self._core.no_padding()
        self.vocab_size = self._core.get_vocab_size()
        # Older checkpoints hold a folder's own files, among which the settings may be spread.
        settings = json.loads(spec["files"].get("special_tokens_map.json", "{}"))
        settings |= json.loads(spec["files"].get("tokenizer_config.json", "{}"))
        self.chat_template = spec["files"].get("chat_template.jinja") or settings.get(
            "chat_template"
        )
        self.date: str | None = spec.get("date")
        """The day that the template takes for today, so that a job's rows never change."""
        self.named_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        added = self._core.get_added_tokens_decoder()
        self.added_ids = {token.content: number for number, token in added.items()}
        self.special_texts = tuple(token.content for token in added.values() if token.special)
        written = {
            text for text in self.added_ids if text.strip() and text in str(self.chat_template)
        }
        self.control_texts = tuple(sorted({*self.special_texts, *written}))
        """The added tokens that give a conversation its structure."""
        self.eos_ids = tuple(dict.fromkeys([*self._named("eos_token"), *spec.get("eos_ids", ())]))
        self.eos_texts = list(filter(None, map(self.piece, self.eos_ids)))

        probe = self._core.encode("a")
        own = [index for index, source in enumerate(probe.sequence_ids) if source is not None]
        if own:
            self.prefix, self.suffix = tuple(probe.ids[: own[0]]), tuple(probe.ids[own[-1] + 1 :])
        if spec.get("add_bos") is not None:
            self.prefix = (self._named("bos_token") or self.eos_ids[:1]) if spec["add_bos"] else ()

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [item.ids for item in self._core.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_with_offsets(self, texts: Sequence[str]) -> list[tuple[list[int], np.ndarray]]:
        encoded = self._core.encode_batch(texts, add_special_tokens=False)
        return [(item.ids, np.array(item.offsets, np.int64).reshape(-1, 2)) for item in encoded]

    def encode_chat(self, text: str, literal: Sequence[TextRange]) -> tuple[list[int], np.ndarray]:
        ids, offsets = super().encode_chat(text, literal)
        if not literal:
            return ids, offsets
        is_literal = np.zeros(len(text), bool)
        for start, end in literal:
            is_literal[start:end] = True
        control = {self.added_ids[text] for text in self.control_texts}
        real = [
            index
            for index, token in enumerate(ids)
            if token in control and not is_literal[slice(*offsets[index])].any()
        ]
        # The tokenizer splits at added tokens first, so each stretch between two stands alone.
        tokens, places = list[int](), list[np.ndarray]()
        for before, after in itertools.pairwise([-1, *real, len(ids)]):
            start = offsets[before, 1] if before >= 0 else 0
            end = offsets[after, 0] if after < len(ids) else len(text)
            own, where = ids[before + 1 : after], offsets[before + 1 : after]
            if is_literal[start:end].any():
                own, where = self._encode_as_text(text[start:end], before >= 0, control)
                where += start
            tokens += own + ids[after : after + 1]
            places += where, offsets[after : after + 1]
        return tokens, np.concatenate(places)

    def decode(self, ids: Sequence[int]) -> str:
        return self._core.decode(ids)

    def spell(self, ids: Sequence[int]) -> str:
        return self._core.decode(ids, skip_special_tokens=False)

    def special_ids(self, texts: Iterable[str]) -> dict[int, str]:
        return {self.added_ids[s]: s for text in texts for s in self.special_texts if s in text}

    def piece(self, token: int) -> str | None:
        return self._core.id_to_token(token) if token >= 0 else None

    def hub_files(self) -> dict[str, str]:
        return self.spec["files"]

    def framed_json(self) -> str:
        """A `tokenizer.json` that itself adds `prefix` and `suffix`."""
        import tokenizers

        ends = {f"end_{n}": token for n, token in enumerate((*self.prefix, *self.suffix))}
        names, cut = list(ends), len(self.prefix)
        core = tokenizers.Tokenizer.from_str(self._core.to_str())
        core.post_processor = tokenizers.processors.TemplateProcessing(
            single=[*names[:cut], "$A", *names[cut:]],
            pair=[*names[:cut], "$A", "$B:1", *names[cut:]],
            special_tokens=[
                {"id": name, "ids": [token], "tokens": [self.piece(token)]}
                for name, token in ends.items()
            ],
        )
        return core.to_str()

    def _encode_as_text(
        self, text: str, follows_a_token: bool, control: set[int]
    ) -> tuple[list[int], np.ndarray]:
        """The anchor stands for the token before, so that no leading space is made up."""
        plain, anchor = self._without_control_tokens, _ANCHOR * follows_a_token
        encoded = plain.encode(anchor + text, add_special_tokens=False)
        ids, offsets = [], []
        for token, span in list(zip(encoded.ids, encoded.offsets, strict=True))[bool(anchor) :]:
            piece = plain.id_to_token(token)
            own: list[Any] = [self._core.token_to_id(piece)]
            if own[0] in control:  # A Unigram model has them among its own pieces.
                own = [part.id for character in piece for part in plain.model.tokenize(character)]
            elif own[0] is None:
                continue
            ids += own
            offsets += [span] * len(own)
        return ids, np.array(offsets, np.int64).reshape(-1, 2) - len(anchor)

    @functools.cached_property
    def _without_control_tokens(self) -> Any:
        import tokenizers

        described, control = json.loads(self._core.to_str()), set(self.control_texts)
        kept = [token for token in described["added_tokens"] if token["content"] not in control]
        plain = tokenizers.Tokenizer.from_str(json.dumps(described | {"added_tokens": kept}))
        plain.add_special_tokens([_ANCHOR])
        return plain

    def _named(self, name: str) -> tuple[int, ...]:
        token = self._core.token_to_id(self.named_tokens.get(name, ""))
        return () if token is None else (token,)


def from_spec(spec: Spec) -> Tokenizer:
    kinds: dict[str, Any] = {"byte": ByteTokenizer, "char": CharTokenizer, "hub": HubTokenizer}
    return kinds[spec["kind"]](spec)


def char_spec(texts: Iterable[str]) -> Spec:
    characters: set[str] = set()
    for text in texts:
        characters.update(text)
    return {"kind": "char", "characters": "".join(sorted(characters))}


def bpe_spec(texts: Iterable[str], vocab_size: int | None) -> Spec:
    """Merges of bytes, as GPT-2 has, learned from the start of `texts`."""
    import tokenizers
    from tokenizers.pre_tokenizers import ByteLevel

    if not vocab_size or vocab_size <= ByteTokenizer.vocab_size:
        raise UserError(
            f"tokenizer=bpe needs a vocab_size above {ByteTokenizer.vocab_size}, such as 4096."
        )

    def counted() -> Iterable[str]:
        left = _MAX_BPE_CHARACTERS
        with console.Progress("learning the tokenizer", None, "byte") as progress:
            for text in texts:
                yield text
                progress.advance(len(text))
                if (left := left - len(text)) <= 0:
                    return

    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer, core.decoder = (
        ByteLevel(add_prefix_space=False),
        tokenizers.decoders.ByteLevel(),
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        show_progress=False,
        special_tokens=[_END],
        initial_alphabet=ByteLevel.alphabet(),
    )
    core.train_from_iterator(counted(), trainer)
    return {"kind": "hub", "files": _files_of(core, _END)}


def _as_hub_files(
    vocabulary: dict[str, int], decoder: Any, eos: str | None = None
) -> dict[str, str]:
    import tokenizers

    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=bool(eos)))
    core.decoder = decoder
    core.add_special_tokens([eos] if eos else [])
    return _files_of(core, eos)


def _files_of(core: Any, eos: str | None) -> dict[str, str]:
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": eos}
    return {"tokenizer.json": core.to_str(), "tokenizer_config.json": json.dumps(settings)}
