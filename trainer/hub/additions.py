"""What a job adds to its tokenizer: a chat template, and new tokens."""

import json
import os
import pathlib
from collections.abc import Sequence

from ..core.errors import UserError
from ..data.text.tokenizers import HubTokenizer, Spec, from_spec
from . import tokenizer as hub_tokenizer

CHATML = (
    "{% if tools %}{{ raise_exception('chatml has no place for tools.') }}{% endif %}"
    "{% for message in messages %}"
    "{% if message.tool_calls %}"
    "{{ raise_exception('chatml has no place for tool calls.') }}{% endif %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def extended(spec: Spec, chat_template: str | None, tokens: Sequence[str]) -> Spec:
    """The result has `new_tokens`, the first id that is new and the one after the last, and
    `trained_tokens`. Markers of the template are special tokens; `tokens` are not, so decoding
    shows them."""
    import tokenizers

    if not (chat_template or tokens):
        return spec
    if not all(map(str.strip, tokens)):
        raise UserError("add_tokens cannot hold empty text or white space alone.")
    old = from_spec(spec)
    files = dict(old.hub_files())
    core = tokenizers.Tokenizer.from_str(files["tokenizer.json"])
    settings = json.loads(files.get("tokenizer_config.json", "{}"))
    markers: dict[str, bool] = {}
    if chat_template:
        settings["chat_template"], markers = _template(chat_template)
        files.pop("chat_template.jinja", None)
    known = {token.content for token in core.get_added_tokens_decoder().values()}
    core.add_tokens(
        [
            tokenizers.AddedToken(text, special=is_special, normalized=False)
            for text, is_special in (dict.fromkeys(tokens, False) | markers).items()
            if text not in known
        ]
    )
    settings.pop("added_tokens_decoder", None)  # tokenizer.json has them all.
    files |= {
        "tokenizer.json": core.to_str(),
        "tokenizer_config.json": json.dumps(settings, indent=2),
    }
    first = old.new_tokens.start if old.new_tokens else old.vocab_size
    kept = spec if isinstance(old, HubTokenizer) else {}
    # A base model often has a template's markers already, in rows that are all alike.
    trained = {
        number
        for number, token in core.get_added_tokens_decoder().items()
        if token.content in tokens
        or (chat_template and token.special and token.content in str(settings["chat_template"]))
    }
    end = core.get_vocab_size()
    trained = trained.union(old.trained_tokens, range(first, end))
    added = {"new_tokens": [first, end], "trained_tokens": sorted(trained)}
    return kept | {"kind": "hub", "files": files} | added


def _template(name: str) -> tuple[object, dict[str, bool]]:
    """A template, and whether each of the added tokens that it writes is special."""
    if name == "chatml":
        return CHATML, {"<|im_start|>": True, "<|im_end|>": True}
    path = pathlib.Path(name).expanduser()
    if os.path.isfile(path):
        try:
            text = path.read_text("utf-8-sig")
            template = json.loads(text)["chat_template"] if path.suffix == ".json" else text
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"chat_template: cannot read {name}: {error!r:.100}") from None
        if "messages" not in str(template):
            raise UserError(
                f"chat_template: {name} is no template, since it never uses 'messages'."
            )
        return template, {}
    if path.suffix in (".jinja", ".j2", ".txt", ".json") or "{" in name:
        raise UserError(f"chat_template must be chatml, a model or a file. There is no {name:.80}.")
    spec = hub_tokenizer.read(name, None, may_grow=False)
    other = spec and from_spec(spec)
    if not (isinstance(other, HubTokenizer) and other.chat_template):
        raise UserError(f"chat_template: {name} has no chat template.")
    written = [
        text for text in other.added_ids if text.strip() and text in str(other.chat_template)
    ]
    return other.chat_template, {text: text in other.special_texts for text in written}
