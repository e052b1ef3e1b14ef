"""What the loops ask of datasets and what they get from models. Nothing here knows about text."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

from ml_collections import ConfigDict

Tree = Any
Batch = dict[str, Any]
"""Arrays that share a leading row axis. A row of zeros must have no weight: it is the padding."""

Metrics = dict[str, tuple[Any, Any]]
"""Name to (sum, weight). Pairs add up exactly across microbatches, devices and batches.

Training lowers `loss` plus any `auxiliary_loss`. The sum of `tokens`, or else the weight of the
loss, is the work that throughput counts."""

Record = dict[str, Any]


def means(metrics: Metrics) -> dict[str, float]:
    """The weighted mean of each metric that has a value, and the weight of the loss."""
    result = {name: float(s) / (abs(float(w)) or 1) for name, (s, w) in metrics.items() if s or w}
    result.pop("tokens", None)
    if "loss" in metrics:
        weight = float(metrics["loss"][1])
        result["weight"] = int(weight) if weight.is_integer() else weight
    return result


@dataclasses.dataclass(kw_only=True)
class Dataset(abc.ABC):
    """A sequence of rows, endless for training, cut into global batches of `batch_size`."""

    name: str
    batch_size: int
    is_training: bool = False

    def check(self) -> None:  # noqa: B027
        """Refuses what is plainly wrong, such as a missing file, without reading the data."""

    def prepare(self, runtime: ConfigDict) -> str:
        """Checks and caches the data. Returns text that changes whenever the data does."""
        return ""

    @abc.abstractmethod
    def batches(self, start: int, rows: range) -> Iterator[Batch]:
        """Yields the given `rows` of each global batch, from row `start` of the sequence on.

        Each process asks for its own `rows`, which may be none, and gets the same number of
        batches. The last batch of a finite sequence may come short; the loop pads it.
        """

    def blank_row(self) -> Batch | None:
        """One row of the right shapes, if they are known without reading the data."""
        return None

    def rows_per_epoch(self) -> int | None:
        """If that is known. `num_epochs` needs it."""
        return None

    def is_mixture(self) -> bool:
        """Whether its parts repeat at rates of their own, so that no pass shows each row once."""
        return False

    def num_batches(self) -> int | None:
        """For the progress bar, if it is known."""
        return None

    def report(self, outputs: Iterable[Batch]) -> tuple[dict[str, float], Iterable[Record]]:
        """Turns the model's per-row outputs, one global batch at a time, into further metrics
        and a record for each example."""
        return {}, ()

    def pictures(self, records: list[Record]) -> dict[str, Any]:
        """uint8 images [height, width, channels] for TensorBoard, given the first records."""
        return {}

    def for_inference(self) -> Dataset:
        """The same examples, with no two in one row."""
        return self

    def for_method(self, method: str) -> Dataset:
        """What `infer` feeds to that method of the model."""
        return self.for_inference()

    def first_row_of(self, example: int) -> int:
        return example

    def records(self, first_example: int, rows: Iterator[Record]) -> Iterator[Record]:
        """A record for each example from `first_example` on, from each row's labels and outputs."""
        return ({"id": number, **row} for number, row in enumerate(rows, first_example))


@dataclasses.dataclass(kw_only=True)
class PackingDataset(Dataset):
    """Its places in the sequence are examples, which it packs into as few rows as they need. Rows
    may differ in length from batch to batch, and `blank_row` is the longest."""

    @property
    def most_rows(self) -> int:
        """Of a batch. The `rows` that `batches` is asked for are a part of so many."""
        return self.batch_size

    @abc.abstractmethod
    def batches(self, start: int, rows: range, stop: int | None = None) -> Iterator[Batch]:
        """Examples from place `stop` on are left out."""


class WeightSource(Protocol):
    """Published weights that a model starts from."""

    def load(self, wanted: Mapping[str, Any], hold: Callable[[str, Any], Any]) -> dict[str, Any]:
        """Given abstract arrays by name, returns those it has values for, in their shardings.
        Each goes through `hold(name, array)` as soon as it is read."""

    def fingerprint(self) -> str:
        """Text that changes whenever the weights do."""

    def names(self) -> set[str]:
        """Of the weights that it has values for."""

    def is_bfloat16(self) -> bool:
        """Whether computing in that dtype rounds none of its matrices."""


@runtime_checkable
class Model(Protocol):
    """What every model has: a Linen module with these two methods."""

    def compute_predictions(self, batch: Batch) -> Any: ...

    def compute_loss(self, predictions: Any, batch: Batch) -> tuple[Metrics, Batch]:
        """The metrics, with `loss` among them, and any outputs for each row."""


@runtime_checkable
class HasExampleBatch(Protocol):
    """A model that can be initialized without reading data."""

    def example_batch(self) -> Batch: ...


@runtime_checkable
class ChecksMesh(Protocol):
    """A model that refuses a mesh whose axes do not divide it."""

    def check_mesh(self, sizes: dict[str, int]) -> None: ...


@runtime_checkable
class ChoosesMicrobatches(Protocol):
    """A model that knows how many rows like `batch` a device should take at once."""

    def rows_at_once(self, batch: Batch) -> int | None: ...


@dataclasses.dataclass(frozen=True)
class Load:
    """What one device has to work on in a step."""

    rows: int
    """In one microbatch."""
    microbatches: int
    mesh_sizes: Mapping[str, int]
    weights: int
    trainable: int
    """Both are numbers of parameters on this device. Outside training, none is trainable."""
    has_quantized_weights: bool


@runtime_checkable
class EstimatesMemory(Protocol):
    """A model for which microbatches and remat can be chosen from an accelerator's memory."""

    def remat_choices(self) -> Mapping[str, Any]:
        """Copies of the model by their `remat`, from the fastest to the smallest."""

    def step_bytes(self, batch: Batch, load: Load) -> dict[str, int]:
        """What a step on rows like `batch` holds on a device beside the state, by its use."""


@runtime_checkable
class QuantizesFrozenWeights(Protocol):
    """A model that can run with some of its matrices quantized."""

    def frozen_forms(self, dtype: str) -> dict[str, str]:
        """The names of those matrices, each with the dtype that it takes for `frozen_dtype`."""


@runtime_checkable
class CountsFlops(Protocol):
    """A model that knows the operations of a training step on one row, for `mfu`."""

    def training_flops(self, batch: Batch) -> float: ...


@runtime_checkable
class ProcessesDecodeOutput(Protocol):
    """A model that changes each decoded record, on the host."""

    def process_decode_out(self, record: Record) -> Record: ...


@runtime_checkable
class TakesImages(Protocol):
    """A decoder whose first `image_tokens` inputs stand for an image."""

    image_tokens: int

    @property
    def image_shape(self) -> tuple[int, int, int]: ...

    def embed_images(self, images: Any) -> Any: ...


class Assets:
    """What an experiment reads from outside to define its model, such as a tokenizer.

    Checkpoints store these values, and put them back before the experiment is built again, so
    the original files are needed only once.
    """

    def __init__(self, stored: Mapping[str, Any] | None = None, is_restored: bool = False) -> None:
        self.values, self.is_restored = dict(stored or {}), is_restored
        self._built: dict[str, Any] = {}

    def remember(self, name: str, read: Callable[[], Any]) -> Any:
        """The stored value, or else what `read` returns, which must fit in JSON."""
        if name not in self.values:
            self.values[name] = read()
        return self.values[name]

    def built(self, name: str, read: Callable[[], Any], build: Callable[[Any], Any]) -> Any:
        """The one object that `build` makes of the remembered value, however many configs ask."""
        if name not in self._built:
            self._built[name] = build(self.remember(name, read))
        return self._built[name]

    def __repr__(self) -> str:
        return "Assets()"
