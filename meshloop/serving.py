"""The `serve` mode: a job's weights behind the HTTP server."""

import contextlib
import functools
import importlib.util
import threading
from typing import TYPE_CHECKING, Any

import jax
from ml_collections import ConfigDict

from .start import Folder, Model, begin
from .trainer.config.experiment import Experiment
from .trainer.core import console
from .trainer.core.errors import RunError, UserError
from .trainer.core.protocols import Record
from .trainer.distributed import processes
from .trainer.inference import grammar
from .trainer.inference.generator import TextGenerator
from .trainer.inference.settings import Sampling
from .trainer.job.finder import CheckpointFinder
from .trainer.job.memory import explained_exhaustion
from .trainer.job.session import Session, Weights
from .trainer.loops import follow, generators

if TYPE_CHECKING:
    from .trainer.serving.worker import Worker

_EXTRA = ("fastapi", "uvicorn", "llguidance", "prometheus_client")
_SET_BY_EACH_REQUEST = {"num_samples", "num_beams", "logprobs", "prompt_logprobs", "top_logprobs"}


@explained_exhaustion()
def serve(
    model: Model,
    job_log_dir: Folder = None,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    follow_checkpoints: bool = False,
    **flags: Any,
) -> None:
    """Answers OpenAI's protocol until SIGTERM or Ctrl-C."""
    if not all(map(importlib.util.find_spec, _EXTRA)):
        raise UserError("Serving needs meshloop's 'serve' extra: pip install '.[serve]'.")
    from .trainer.serving import app, metrics, service, worker

    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(app.bind(host, port))
        experiment, launch = begin(model, job_log_dir, flags)
        defaults, finder = _defaults(experiment), CheckpointFinder(launch)
        if jax.process_count() > 1:
            raise UserError("A server is one process; it uses all of that machine's devices.")
        if follow_checkpoints and finder.named_step is not None:
            raise UserError("--follow_checkpoints cannot follow a single, named step.")
        sessions = follow.Sessions(experiment, launch)
        session, weights = follow.open_weights(
            experiment, launch, sessions=sessions, for_engine=True
        )
        console.say(f"{session.describe()}\nCompiling ...")
        closing = threading.Event()

        def give_up() -> None:
            closing.set()
            server.should_exit = server.force_exit = True

        engines = worker.Worker(functools.partial(_generator, session, weights), give_up)
        stack.callback(engines.close)
        with contextlib.suppress(UserError):  # Only requests with a schema or tools need it.
            grammar.vocabulary(engines.generator.tokenizer)
        names, room = _names(session.experiment), launch.runtime.max_queue
        server = app.make_server(
            service.Service(engines, metrics.ServerMetrics(engines), names, defaults, room),
            launch.runtime.shutdown_seconds,
        )
        if follow_checkpoints:
            watch = functools.partial(
                _follow, sessions, finder, launch.runtime, engines, weights.id, closing
            )
            watcher = threading.Thread(target=watch, name="follow", daemon=True)
            watcher.start()
            stack.callback(watcher.join)
        stack.callback(closing.set)
        del weights  # The engines have all that they need of them.
        listener.listen(2048)
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        console.say(f"Serving {names[0]}, step {engines.step}, at http://{address}/v1")
        server.run([listener])
        if closing.is_set():
            raise RunError("The engine failed, and could not be started again.")


def _generator(
    session: Session, weights: Weights, num_pages: int | None = None
) -> tuple[int, TextGenerator]:
    return weights.step, generators.make_generator(
        session, weights.params, True, num_pages=num_pages
    )


def _defaults(experiment: Experiment) -> Record:
    """The sampling knobs for what a request leaves out: OpenAI's defaults, except where this
    command sets a knob. It resets the experiment's own, which are meant for its own prompts."""
    own = experiment.overridden() & Sampling.knobs().keys()
    for name in own & _SET_BY_EACH_REQUEST:
        raise UserError(f"{name} has no effect in --mode=serve.")
    defaults = {"temperature": 1.0} | {name: getattr(experiment, name) for name in own}
    # This one is valid only beside `logprobs`, which each request sets for itself.
    kept = own - {"logprobs_as_sampled"}
    for name in (Sampling.knobs().keys() & experiment.knobs().keys()) - kept:
        setattr(experiment, name, getattr(Sampling, name))
    return defaults


def _names(experiment: Experiment) -> list[str]:
    parts = experiment.qualified_name().split(".")
    names = [".".join(parts[first:]) for first in range(len(parts))]
    pretrained = getattr(experiment, "pretrained", None)
    return [*names, *([pretrained] if pretrained else [])]


def _follow(
    sessions: follow.Sessions,
    finder: CheckpointFinder,
    runtime: ConfigDict,
    engines: Worker,
    seen: str,
    closing: threading.Event,
) -> None:
    """Swaps in each new checkpoint. One that cannot be served is reported once, and skipped."""
    complaint = ""
    while not closing.wait(runtime.poll_seconds):
        try:
            if not finder.steps():
                continue
            with console.muted():
                checkpoint, latest = finder.choose(prefer_best=True, verify=False)
            if checkpoint.manifest.id != seen:
                seen = checkpoint.manifest.id
                with finder.held():
                    checkpoint.verify(processes.exchange)
                    session = sessions.of(checkpoint, latest)
                    weights = session.weights(checkpoint, for_engine=True)
                generators.decode_settings(session)  # A model that cannot decode is not swapped in.
                # A pool of the same size needs no new programs.
                is_same_model = session.task.tokenizer is engines.generator.tokenizer
                pages = engines.generator.schedulers[0].engine.num_pages if is_same_model else None
                engines.swap(functools.partial(_generator, session, weights, pages))
                del weights
                console.say(f"Serving step {checkpoint.step} from the next request on.")
        except (RunError, OSError, ValueError) as error:
            if str(error) != complaint:
                complaint = str(error)
                console.say(f"Staying with step {engines.step}. {error}")
