"""What a sentence-transformers folder adds: pooling, dense layers and a length limit."""

import dataclasses
import glob
import pathlib
import re
from collections.abc import Mapping
from typing import Any, Self

from ..core.errors import UserError
from ..data.text.embedding import TextSettings
from ..layers.pooling import ACTIVATIONS, MODES, Dense, Pooling
from ..models.families import standard
from ..models.families.common import Tensor
from . import folder

WEIGHTS = "model.safetensors"
_LIST, _OF_TEXTS, _OF_THE_MODEL = folder.SENTENCE_FILES
_OLD_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_PLAIN_TEXT = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
# The last three bear only on speed, or on calls that say whether a text is a query or a document.
_TEXT_KEYS = {"max_seq_length", "do_lower_case", "unpad_inputs", "query_length", "document_length"}
_OF_THE_VECTOR = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")


@dataclasses.dataclass(frozen=True)
class SentenceModules:
    """The folder's settings, in a form that a checkpoint can store."""

    name: str
    files: Mapping[str, Any]
    """The content of each JSON file, by its path."""
    longest_text: int | None = None
    """As the tokenizer has it."""
    obstacle: str | None = None
    """Only embedding is refused for it. The model serves every other mode."""

    @classmethod
    def read(cls, name: str) -> Self | None:
        root = folder.find(name)
        if not (root / _LIST).exists():
            return None
        try:
            found = cls(name, *_read_files(name, root))
            found.pooling()
        except UserError as error:
            return cls(name, {}, obstacle=str(error))
        except KeyError, TypeError, ValueError, AttributeError:
            return cls(
                name, {}, obstacle=f"{name}: {_LIST} or a module's config.json is malformed."
            )
        return found

    def pooling(self) -> Pooling:
        if self.obstacle:
            return Pooling(obstacle=self.obstacle)
        self._require(_OF_TEXTS, _PLAIN_TEXT, known=_TEXT_KEYS)
        self._require(_OF_THE_MODEL, {"model_type": "SentenceTransformer"})
        kinds = [kind for kind, _ in self._modules()]
        if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
            raise UserError(
                f"{self.name}: {_LIST} lists {', '.join(kinds):.300}. meshloop implements "
                "Transformer and Pooling, followed by any of Dense and Normalize."
            )
        paths = [f"{path}/config.json" for _, path in self._modules()]
        for path in paths[2:]:
            self._require(path, _OF_THE_VECTOR | {"use_residual": False})
        pairs = zip(kinds[2:], paths[2:], strict=True)
        steps = tuple(self._dense(path) if kind == "Dense" else None for kind, path in pairs)
        kept = self.files.get(_OF_THE_MODEL, {}).get("truncate_dim")
        return Pooling(self._modes(paths[1]), steps, kept)

    def text_settings(self) -> TextSettings:
        texts, model = self.files.get(_OF_TEXTS, {}), self.files.get(_OF_THE_MODEL, {})
        return TextSettings(
            texts.get("max_seq_length") or self.longest_text,
            bool(texts.get("do_lower_case")),
            (model.get("prompts") or {}).get(model.get("default_prompt_name")) or "",
        )

    def tensors(self) -> dict[str, list[Tensor]]:
        """By the file that holds them. Their names start with that file's, and a colon."""
        found = {}
        for index, (kind, path) in enumerate(self._modules()[2:]):
            if kind == "Dense":
                file, dense = f"{path}/{WEIGHTS}", self._dense(f"{path}/config.json")
                names = f"{file}:linear", f"pooling.dense_{index}"
                found[file] = standard.linear(*names, bias=dense.use_bias)
        return found

    def write_settings(self, target: pathlib.Path) -> None:
        for _, path in self._modules()[1:]:
            (target / path).mkdir(exist_ok=True)
        known = {
            *folder.SENTENCE_FILES,
            *(f"{path}/config.json" for _, path in self._modules()[1:]),
        }
        for path in known & self.files.keys():
            folder.write_json(target / path, self.files[path])

    def _modules(self) -> list[tuple[str, str]]:
        return _kinds_and_paths(self.name, self.files.get(_LIST, []))

    def _modes(self, path: str) -> tuple[str, ...]:
        config = self.files[path]
        old = [mode for key, mode in _OLD_MODES.items() if config.get(f"pooling_mode_{key}")]
        modes = config.get("pooling_mode") or old or "mean"
        modes = (modes,) if isinstance(modes, str) else tuple(modes)
        self._require(path, {"include_prompt": True} if self.text_settings().prompt else {})
        for mode in set(modes) - set(MODES):
            raise self._unsupported(path, "pooling_mode", mode)
        return modes

    def _dense(self, path: str) -> Dense:
        config = self.files[path]
        function = config.get("activation_function", "torch.nn.Tanh")
        name = function.rpartition(".")[2]
        if not function.startswith("torch.") or name not in ACTIVATIONS:
            raise self._unsupported(path, "activation_function", function)
        return Dense(int(config["out_features"]), bool(config.get("bias", True)), name)

    def _require(self, path: str, supported: Mapping[str, Any], known: Any = None) -> None:
        """Given the other `known` keys, any further one must be unset."""
        for key, value in self.files.get(path, {}).items():
            is_unknown = known is not None and key not in known and key not in supported and value
            if is_unknown or (key in supported and value not in (None, supported[key])):
                raise self._unsupported(path, key, value)

    def _unsupported(self, path: str, key: str, value: Any) -> UserError:
        return UserError(
            f"{self.name}: {path} sets {key} to {value!r:.80}, which meshloop does not implement."
        )


def _kinds_and_paths(name: str, listed: list[dict[str, Any]]) -> list[tuple[str, str]]:
    """A class from another package keeps its whole name, and so is unknown."""
    modules: list[tuple[str, str]] = []
    for entry in listed:
        kind, path = entry["type"], entry["path"]
        if not re.fullmatch(r"(\w[\w.-]*)?", path) or bool(path) != bool(modules):
            raise UserError(f"{name}: {_LIST} has a module at {path!r:.80}, which is not read.")
        is_theirs = kind.startswith("sentence_transformers.")
        modules.append((kind.rpartition(".")[2] if is_theirs else kind, path))
    return modules


def _read_files(name: str, root: pathlib.Path) -> tuple[dict[str, Any], int | None]:
    files: dict[str, Any] = {_LIST: folder.read_json(root / _LIST, list)}
    modules = _kinds_and_paths(name, files[_LIST])[1:]
    configs = [f"{path}/config.json" for _, path in modules]
    weights = [f"{path}/{WEIGHTS}" for kind, path in modules if kind == "Dense"]
    root = folder.find(name, tuple(map(glob.escape, [*configs, *weights, _LIST])))
    for path in (path for path in weights if not (root / path).exists()):
        raise UserError(f"{name} has no {path}. meshloop reads no pickled weights.")
    paths = _OF_TEXTS, _OF_THE_MODEL, *configs, "tokenizer_config.json"
    files |= {path: folder.read_json(root / path) for path in paths if (root / path).exists()}
    tokenizer = files.pop("tokenizer_config.json", {})
    if tokenizer.get("truncation_side") == "left":
        raise UserError(
            f"{name} sets truncation_side to 'left', which meshloop does not implement."
        )
    return files, int(min(tokenizer.get("model_max_length") or 0, 2**31)) or None
