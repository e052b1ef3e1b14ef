"""Makes a session's text generator, for decoding, serving and rollouts."""

import itertools

from ..backends.base import view_on
from ..core import console
from ..core.errors import UserError
from ..core.protocols import ProcessesDecodeOutput, Tree
from ..data.io.sources import Source
from ..data.text.examples import all_text
from ..inference.engine import Engine
from ..inference.generator import TextGenerator
from ..inference.grammar import grammar_for
from ..inference.settings import EngineSettings, Sampling, values_of
from ..job.session import Session
from ..models.classifier import Classifier
from ..models.decoder import Decoder
from ..models.encoder import Encoder

_CALIBRATION_TOKENS = 2048


def decode_settings(session: Session) -> tuple[Sampling, EngineSettings]:
    experiment, task = session.experiment, session.task
    if isinstance(task.model, Classifier | Encoder):
        kind = "A classifier" if isinstance(task.model, Classifier) else "An encoder"
        raise UserError(f"{kind} generates no text. Use --mode=infer.")
    if not isinstance(task.model, Decoder) or task.tokenizer is None:
        raise UserError(
            "Decoding needs a language model with a tokenizer; "
            f"{experiment.qualified_name()} has none."
        )
    if hasattr(task.model, "decode"):
        raise UserError(
            f"{type(task.model).__name__}.decode has no effect on prompts, which the engine "
            "decodes. Have decoder_datasets() return datasets, or override process_decode_out."
        )
    task.model.cache_spec()  # It refuses a layer that cannot decode.
    sampling = Sampling(**values_of(Sampling, experiment))
    sampling.check_sampling(task.tokenizer.vocab_size)
    if sampling.json_schema is not None:
        grammar_for(sampling.json_schema, task.tokenizer)
    return sampling, EngineSettings(**values_of(EngineSettings, experiment))


def make_generator(
    session: Session, params: Tree, serves: bool = False, **engine_settings: int | None
) -> TextGenerator:
    """With an engine for each copy of the weights that this process has a part in.
    `engine_settings` take the place of the experiment's."""
    sampling, settings = decode_settings(session)
    model, tokenizer = session.task.model, session.task.tokenizer
    assert tokenizer
    settings = settings.with_knobs(**{name: x for name, x in engine_settings.items() if x})
    calibration = calibration_tokens(session)
    _say_which_defaults_are_not_followed(session, sampling)
    engines = [
        Engine(
            model,
            view_on(mesh, params),
            mesh,
            settings,
            tokenizer.vocab_size,
            calibration,
            serves,
        )
        for mesh in session.backend.replicas()
        if mesh.local_devices
    ]
    process = model.process_decode_out if isinstance(model, ProcessesDecodeOutput) else None
    return TextGenerator(engines, tokenizer, sampling, session.experiment.seed, process)


def _say_which_defaults_are_not_followed(session: Session, sampling: Sampling) -> None:
    published = getattr(session.task.pretrained, "generation_config", {})
    names = ["repetition_penalty", "num_beams"]
    if published.get("do_sample"):
        published, names = (
            {"temperature": 1.0} | published,
            ["temperature", "top_k", "top_p", "min_p", *names],
        )
    flags = [
        f"--fdl.{name}={published[name]}"
        for name in names
        if isinstance(published.get(name), int | float)
        and published[name] != getattr(sampling, name)
        and name not in session.experiment.overridden()
    ]
    if flags:
        console.say_once(
            "This run does not follow the model's generation_config.json. To do so, add "
            f"{' '.join(flags)}"
        )


def calibration_tokens(session: Session) -> list[int]:
    settings, tokenizer = decode_settings(session)[1], session.task.tokenizer
    if settings.kv_cache_dtype != "int8_static" or not tokenizer:
        return []
    texts = all_text([Source(knob="calibration_files", files=settings.calibration_files)])
    encoded = (tokenizer.encode(text[: 16 * _CALIBRATION_TOKENS]) for text in texts)
    tokens = itertools.chain(tokenizer.prefix, itertools.chain.from_iterable(encoded))
    return list(itertools.islice(tokens, _CALIBRATION_TOKENS))
