"""What `verify` asks of an experiment. Each check returns its complaint, or None."""

import dataclasses
import functools
import itertools
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..backends.base import Backend, view_on
from ..backends.feed import rows_in_a_batch, take_apart
from ..backends.pmap import PmapBackend
from ..backends.sharding import pad_rows
from ..config.experiment import Experiment
from ..core import trees
from ..core.arithmetic import round_up
from ..core.protocols import Batch, Metrics, PackingDataset, Tree
from ..inference.engine import Engine
from ..inference.generation import Generation
from ..inference.scheduler import Scheduler
from ..inference.settings import EngineSettings, Sampling
from ..job import reference
from ..job.finder import CheckpointFinder
from ..job.folder import Job, Launch
from ..job.restore import initial_state
from ..job.session import Session
from ..loops.train import train_and_evaluate
from ..models.classifier import Classifier
from ..models.decoder import Decoder
from ..tasks.steps import gradient_step

ROWS, STEPS = 8, 4


class NotApplicable(Exception):
    """A check does not apply to this experiment, for the reason given."""


class Checks:
    """Runs an experiment in several ways that must agree."""

    def __init__(self, experiment: Experiment, launch: Launch) -> None:
        self._experiment, self._launch = experiment, launch
        self._session = session = Session(experiment, launch.runtime, ("train", "eval"))
        self._data = (session.datasets["train"] + session.datasets["eval"])[0]
        self._data.prepare(launch.runtime)
        reference.store_scores(session, [self._data], 0, STEPS * self._data.batch_size)
        self._model, self._spmd = session.task.model, session.backend
        self._batches = self._read(range(rows_in_a_batch(self._data)), STEPS - 1)
        # Weights that start at zero, as LoRA's do, would hide what lies behind them.
        state, noise = initial_state(session, None, None), np.random.default_rng(0)
        params = jax.tree.map(
            lambda x: x + 0.02 * noise.standard_normal(x.shape, np.float32),
            jax.device_get(state.params),
        )
        params = jax.device_put(params, jax.tree.map(lambda x: x.sharding, state.params))
        self._state = state.replace(params=params, opt_state=None, ema={})
        self._state = self._state.replace(companions=session.companions.weights_in_step())
        self._multiple = 2 * jax.device_count()

    def all(self) -> dict[str, Callable[[], str | None]]:
        return {
            "pmap and SPMD agree": self.backends_agree,
            "accumulation agrees": self.accumulation_agrees,
            "padding changes nothing": self.padding_changes_nothing,
            "every trainable weight gets a gradient": self.every_weight_learns,
            "no token sees the future": self.no_token_sees_the_future,
            "cached decoding equals the full forward pass": self.cache_is_exact,
            "processes share out the same data": self.data_splits,
            "a resume is exact": self.resume_is_exact,
        }

    def backends_agree(self) -> str | None:
        backend, batch = PmapBackend(), self._batches[0]
        found = self._gradients(backend, 1, batch, jax.device_get(self._state))
        advice = "A row's result must not depend on other rows, as through a mean over the batch."
        return _difference(self._expected, found, advice)

    def accumulation_agrees(self) -> str | None:
        if self._state.model_state:
            raise NotApplicable("batch statistics are those of each microbatch")
        found = self._gradients(self._spmd, 2, self._batches[0], self._state)
        advice = "Return each metric as a sum over rows and its weight, not as a mean."
        return _difference(self._expected, found, advice)

    def padding_changes_nothing(self) -> str | None:
        few = jax.tree.map(lambda x: x[: jax.device_count()], self._batches[0])
        bare = self._gradients(self._spmd, 1, few, self._state, jax.device_count())
        padded = self._gradients(self._spmd, 1, few, self._state)
        return _difference(bare, padded, "A row of zeros must have no weight, and give no NaN.")

    def every_weight_learns(self) -> str | None:
        found = [self._gradients(self._spmd, 1, batch, self._state)[0] for batch in self._batches]
        idle = [name for name in found[0] if not any(each[name].any() for each in found)]
        advice = "Use them in the loss, or list them in freeze."
        return f"No gradient reaches {', '.join(idle[:5])}. {advice}" if idle else None

    def no_token_sees_the_future(self) -> str | None:
        batch = self._batches[0]
        inputs, targets = (np.asarray(batch.get(name, ())) for name in ("inputs", "targets"))
        is_text = inputs.ndim == 2 and inputs.shape == targets.shape and inputs.dtype.kind in "iu"
        if not is_text or (inputs[:, 1:] == targets[:, :-1]).mean() < 0.5:
            raise NotApplicable("the targets are not the next inputs")
        before, length = self._predict(self._state.params, batch), inputs.shape[1]
        for cut in sorted({1, length // 2, length - 1} - {0}):
            is_later = np.arange(length) >= cut
            changed = np.where(is_later, (inputs + 1) % (max(inputs.max(), 1) + 1), inputs)
            after = self._predict(self._state.params, batch | {"inputs": changed})
            for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
                by_position = old.shape[:2] == inputs.shape
                if by_position and not np.allclose(old[:, :cut], new[:, :cut], atol=1e-5):
                    return (
                        f"Changing the inputs from position {cut} on changed earlier predictions."
                    )
        return None

    def cache_is_exact(self) -> str | None:
        if not isinstance(self._model, Decoder):
            raise NotApplicable("the model is not a Decoder")
        if isinstance(self._model, Classifier):
            raise NotApplicable("a classifier does not decode")
        row = jax.tree.map(lambda x: x[:1], self._batches[0])
        new = min(4, self._model.config.architecture.context // 2)
        prompt = row["inputs"][0, : min(20, self._model.config.architecture.context - new)].tolist()
        mesh = self._spmd.replicas()[0]
        settings = EngineSettings(decode_slots=1, page_size=4, decode_context=len(prompt) + new)
        engine = Engine(self._model, view_on(mesh, self._state.params), mesh, settings)
        image = row["image"][0] if engine.image_tokens else None
        sampling = Sampling(max_new_tokens=new, prompt_logprobs=True)
        source = row["source"][0, : len(prompt)].tolist() if "source" in row else []
        item = Generation(prompt, len(prompt), sampling, image=image, source=source)
        scheduler = Scheduler(engine)
        scheduler.submit(item)
        while scheduler.load:
            scheduler.dispatch()
            scheduler.collect()
        tokens = np.array([item.tokens])
        batch = {
            "inputs": tokens[:, :-1],
            "targets": tokens[:, 1:],
            "weights": tokens[:, 1:] * 0 + 1.0,
        }
        batch |= {"image": row["image"]} if engine.image_tokens else {}
        batch |= {"source": np.array([source])} if source else {}
        score = jax.jit(functools.partial(self._model.apply, method="score"))
        full = score({"params": self._state.params}, batch)["token_logprobs"][0]
        gap = np.abs(np.array([*(item.prompt_logprobs or ()), *item.logprobs]) - full).max()
        advice = (
            "Decoding runs __call__ and logits on the new tokens alone, so only attention may mix "
            "tokens, through the cache. It does not run compute_predictions."
        )
        return None if gap < 1e-3 else f"Log-probabilities differ by {gap:.2g}. {advice}"

    def data_splits(self) -> str | None:
        if isinstance(self._data, PackingDataset):
            raise NotApplicable("each process packs its own examples")
        size = self._data.batch_size
        halves = [self._read(rows, 1)[0] for rows in (range(size // 2), range(size // 2, size))]
        joined = jax.tree.map(lambda *parts: np.concatenate(parts), *halves)
        if jax.tree.all(jax.tree.map(np.array_equal, joined, self._batches[0])):
            return None
        return "batches(start, rows) must yield just those rows, and the same ones every time."

    def resume_is_exact(self) -> str | None:
        if not self._data.is_training:
            raise NotApplicable("there is no training set")
        finals = []
        with tempfile.TemporaryDirectory() as folder:
            for name, source in (("whole", None), ("resumed", f"{folder}/whole")):
                launch = dataclasses.replace(
                    self._launch,
                    job=Job(f"{folder}/{name}"),
                    restore_checkpoint_dir=source,
                    restore_checkpoint_step=source and STEPS // 2,  # type: ignore[arg-type]
                )
                train_and_evaluate(self._experiment, launch)
                last = CheckpointFinder(dataclasses.replace(self._launch, job=launch.job)).newest()
                finals.append(
                    jax.device_get(last.restore(trees.flatten(self._session.state_layout)))
                )
        differing = [n for n, x in finals[0].items() if x.tobytes() != finals[1][n].tobytes()]
        advice = (
            "Batches must depend on `start` and the seed alone, and the model on JAX's keys alone."
        )
        return f"{differing[0]} differs after a resume. {advice}" if differing else None

    @functools.cached_property
    def _expected(self) -> tuple[Tree, Metrics]:
        return self._gradients(self._spmd, 1, self._batches[0], self._state)

    @functools.cached_property
    def _predict(self) -> Callable[[Tree, Batch], Tree]:
        apply = functools.partial(self._model.apply, method="compute_predictions")
        state = self._state.model_state
        return jax.jit(lambda params, batch: apply({"params": params, **state}, batch))

    def _read(self, rows: range, count: int) -> list[Batch]:
        batches = itertools.islice(self._data.batches(0, rows), count)
        return [take_apart(self._data, batch, rows_in_a_batch(self._data))[0] for batch in batches]

    def _gradients(
        self, backend: Backend, microbatches: int, batch: Batch, state: Tree, multiple: int = 0
    ) -> tuple[Tree, Metrics]:
        rows, multiple = len(jax.tree.leaves(batch)[0]), multiple or self._multiple
        ids = jnp.arange(round_up(rows, multiple))
        padded = jax.tree.map(lambda x: pad_rows(x, len(ids)), batch)
        placed = backend.place(padded | {"row_ids": np.where(ids < rows, ids, -1)}, len(ids))
        return jax.device_get(self._compiled(backend, microbatches)(state, placed))

    @functools.cache  # noqa: B019
    def _compiled(self, backend: Backend, microbatches: int) -> Callable[..., Any]:
        def step(state: Tree, batch: Batch) -> tuple[Tree, Metrics]:
            # The dropout stream follows the layout of rows, which would hide real differences.
            task = self._session.task
            return gradient_step(task, backend, microbatches, state, batch, dropout=False)[:2]

        return backend.compile(step)


def _difference(
    expected: tuple[Tree, Metrics], found: tuple[Tree, Metrics], advice: str
) -> str | None:
    for name, (total, weight) in expected[1].items():
        ours, theirs = total / max(weight, 1e-30), found[1][name][0] / max(found[1][name][1], 1e-30)
        if name != "tokens" and not np.isclose(ours, theirs, rtol=1e-4, atol=1e-6):
            return f"{name} is {ours:.6g} one way and {theirs:.6g} the other. {advice}"
    whole = np.linalg.norm([np.linalg.norm(gradient) for gradient in expected[0].values()])
    for name, gradient in expected[0].items():
        tolerance = 1e-3 * np.linalg.norm(gradient) + 1e-5 * whole
        if not np.linalg.norm(gradient - found[0][name]) <= tolerance:  # NaN fails too.
            return f"The gradient of {name} differs. {advice}"
    return None
