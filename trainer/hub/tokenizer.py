"""A folder's tokenizer, as Transformers resolves it, and back into a folder."""

import base64
import contextlib
import datetime
import json
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

from ..core import console, imports
from ..core.errors import UserError
from ..data.text.tokenizers import HubTokenizer, Spec, Tokenizer, from_spec
from . import folder

_USUAL_ENDINGS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "</s>",
    "<eos>",
    "[EOS]",
    "<|im_end|>",
    "[SEP]",
)
_OF_ONE_LOAD = ("is_local", "local_files_only", "name_or_path", "auto_map")
_SENTENCEPIECE = "tokenizer.model"


def read(name: str, add_bos: bool | None, may_grow: bool = True) -> Spec | None:
    """`name` is a hub name, a folder or a `tokenizer.json`. None if it has no tokenizer.

    The spec holds what Transformers made of the files, so it means the same in every later run.
    """
    with _copy_of(name) as copy:
        present = {path.name for path in copy.iterdir()}
        if not present & {
            "tokenizer.json",
            "vocab.json",
            "vocab.txt",
            "spiece.model",
            _SENTENCEPIECE,
        }:
            return None
        resolved, eos_ids = _load(copy, name), _configured_endings(copy)
        if resolved.eos_token is None and not eos_ids:
            _choose_ending(resolved, name, may_grow)
        with tempfile.TemporaryDirectory() as scratch:
            resolved.save_pretrained(scratch, save_jinja_files=False)
            settings = folder.read_json(pathlib.Path(scratch, "tokenizer_config.json"))
        settings = {key: value for key, value in settings.items() if key not in _OF_ONE_LOAD}
        files = {
            "tokenizer.json": resolved.backend_tokenizer.to_str(),
            "tokenizer_config.json": json.dumps(settings, indent=2, ensure_ascii=False),
        }
        spec: Spec = {"kind": "hub", "files": files, "eos_ids": eos_ids, "add_bos": add_bos}
        if "strftime_now" in str(resolved.chat_template):
            spec["date"] = datetime.date.today().isoformat()
        if _SENTENCEPIECE in present:  # Never read here, but converters need it in an export.
            spec["sentencepiece"] = base64.b64encode((copy / _SENTENCEPIECE).read_bytes()).decode()
    return spec


def within_rows(spec: Spec, rows: int, name: str) -> Spec:
    """Without special tokens for which the model has no rows, such as a text model's marker of
    images. A tokenizer that is larger in any other way stays so, to be refused."""
    core = json.loads(spec["files"]["tokenizer.json"])
    beyond = [token for token in core["added_tokens"] if token["id"] >= rows]
    if not beyond:
        return spec
    whole = from_spec(spec)
    needed = {*whole.eos_ids, *whole.prefix}
    if any(not token["special"] or token["id"] in needed for token in beyond):
        return spec
    core["added_tokens"] = [token for token in core["added_tokens"] if token not in beyond]
    smaller = spec | {"files": spec["files"] | {"tokenizer.json": json.dumps(core)}}
    if from_spec(smaller).vocab_size > rows:
        return spec
    texts = ", ".join(token["content"] for token in beyond)
    console.say_once(f"{name} has no rows for these tokens, which are read as text: {texts:.200}")
    return smaller


def check_same_vocabulary(tokenizer: Tokenizer, name: str, model: str) -> None:
    """Refuses a tokenizer whose ids mean something else to the model. Added tokens may differ,
    as they do between a base model and its tuned version."""
    with console.muted():
        spec = read(model, None, may_grow=False)
    if spec is None:
        return
    own, other = (
        from_spec({"kind": "hub", "files": each.hub_files()})
        for each in (from_spec(spec), tokenizer)
    )
    assert isinstance(own, HubTokenizer) and isinstance(other, HubTokenizer)
    added = set(own.added_ids.values())
    for token in range(own.vocab_size):
        if token not in added and (ours := own.piece(token)) != (theirs := other.piece(token)):
            raise UserError(
                f"The tokenizer {name} has another vocabulary than {model}: token {token} is "
                f"{ours!r} to the model, but {theirs!r} to that tokenizer."
            )


def write(target: pathlib.Path, tokenizer: Tokenizer) -> None:
    """Into a folder that has its config.json, so that Transformers gives the same ids."""
    files = tokenizer.hub_files()
    for name, text in files.items():
        # The names come from a checkpoint, so they must not lead out of the folder.
        (target / pathlib.Path(name).name).write_text(text, encoding="utf-8")
    if not isinstance(tokenizer, HubTokenizer):
        return
    if "sentencepiece" in tokenizer.spec:
        (target / _SENTENCEPIECE).write_bytes(base64.b64decode(tokenizer.spec["sentencepiece"]))
    settings = json.loads(files.get("tokenizer_config.json", "{}"))
    if isinstance(settings.get("chat_template"), str):
        template = target / "chat_template.jinja"
        template.write_text(str(tokenizer.chat_template), encoding="utf-8")
    if tokenizer.spec.get("add_bos") is not None:
        (target / "tokenizer.json").write_text(tokenizer.framed_json(), encoding="utf-8")
        settings |= {"add_bos_token": bool(tokenizer.prefix)}
        settings |= {"bos_token": tokenizer.piece(tokenizer.prefix[0])} if tokenizer.prefix else {}
    # A named class may rebuild the tokenizer by rules of its own; the plain one takes the file.
    for changes in ({}, {"tokenizer_class": "PreTrainedTokenizerFast"}):
        folder.write_json(target / "tokenizer_config.json", settings | changes)
        if _reads_alike(_load(target, str(target)), tokenizer):
            return
    console.say("Transformers rebuilds this family's tokenizer, and may split some text otherwise.")


def _reads_alike(theirs: Any, ours: HubTokenizer) -> bool:
    ending = "".join(ours.eos_texts[:1])
    texts = [" a b", f"It's 12345 {ending}\nCafe\u0301  ok{ending} 😀\r\n\n"]
    return all(theirs.encode(t) == [*ours.prefix, *ours.encode(t), *ours.suffix] for t in texts)


@contextlib.contextmanager
def _copy_of(name: str) -> Iterator[pathlib.Path]:
    """The tokenizer's files alone, so no code, and without the BOM that Transformers refuses."""
    sources = {"tokenizer.json": pathlib.Path(name)}
    if not pathlib.Path(name).is_file():
        root = folder.find(name)
        paths = [path for pattern in folder.SMALL_FILES for path in root.glob(pattern)]
        sources = {str(path.relative_to(root)): path for path in paths}
    with tempfile.TemporaryDirectory() as scratch:
        for relative, source in sources.items():
            if source.suffix == ".json" and relative != "tokenizer.json":
                folder.read_json(source)
            target = pathlib.Path(scratch, relative)
            target.parent.mkdir(exist_ok=True)
            target.write_bytes(source.read_bytes().removeprefix(b"\xef\xbb\xbf"))
        yield pathlib.Path(scratch)


def _load(path: pathlib.Path, name: str) -> Any:
    library = imports.transformers()
    options = {"trust_remote_code": False, "local_files_only": True}
    try:
        with imports.quiet_transformers():
            config = library.PreTrainedConfig()
            if (path / "config.json").exists():
                with contextlib.suppress(ValueError):  # A family that Transformers does not know.
                    config = library.AutoConfig.from_pretrained(path, **options)
            config.name_or_path = name  # It corrects some published tokenizers by their name.
            is_bare = not (config.model_type or (path / "tokenizer_config.json").exists())
            kind = library.TokenizersBackend if is_bare else library.AutoTokenizer
            loaded = kind.from_pretrained(path, **options, **{} if is_bare else {"config": config})
    except Exception as error:  # It raises whatever its parsers do.
        reason = str(error).strip().partition("\n")[0].replace(str(path), name)
        raise UserError(f"The tokenizer of {name} cannot be read: {reason:.300}") from None
    if not hasattr(loaded, "backend_tokenizer"):
        raise UserError(f"The tokenizer of {name} has no form that the tokenizers library runs.")
    return loaded


def _configured_endings(path: pathlib.Path) -> list[int]:
    for file in (path / "generation_config.json", path / "config.json"):
        found = folder.read_json(file).get("eos_token_id") if file.exists() else None
        if found is not None:
            return found if isinstance(found, list) else [found]
    return []


def _choose_ending(resolved: Any, name: str, may_grow: bool) -> None:
    """Without an EOS, a model could not learn where a text ends."""
    vocabulary = resolved.get_vocab()
    if ending := next((text for text in _USUAL_ENDINGS if text in vocabulary), None):
        if ending != resolved.sep_token:
            console.say(f"{name} names no EOS token, so its {ending} is used as one.")
    elif may_grow:
        ending = _USUAL_ENDINGS[0]
        console.say(f"{name} has no EOS token, so {ending} is added as one.")
    else:
        console.say(f"{name} has no EOS token, so texts have no end that a model could learn.")
        return
    resolved.add_special_tokens({"eos_token": ending})
