"""meshloop: train, evaluate and decode registered JAX experiments."""

import importlib
import pathlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# In a checkout, `configs`, `registry` and `trainer` lie beside this folder, not inside it.
_here = pathlib.Path(__file__).parent
if not (_here / "trainer").is_dir():
    __path__.append(str(_here.parent))

# Names load on first use, so that `--help` does not wait for JAX.
_HOMES = {
    "register": ".registry",
    "get_model": ".registry",
    "Experiment": ".trainer.config.experiment",
    "register_family": ".trainer.models.families",
    "Hook": ".trainer.core.hook",
    "Trainer": ".trainer.loops.train",
    "Model": ".trainer.core.protocols",
    "Architecture": ".trainer.models.config",
    "Role": ".trainer.config.knobs",
    "Dataset": ".trainer.core.protocols",
    "UserError": ".trainer.core.errors",
    "Task": ".trainer.tasks.task",
    "Learner": ".trainer.tasks.learner",
    "Engine": ".trainer.inference.engine",
    "Decoder": ".trainer.models.decoder",
    "Predictor": ".predictor",
    "InferenceRunner": ".runner",
    "train_and_evaluate": ".api",
    "evaluate": ".api",
    "decode": ".api",
    "export": ".api",
    "infer": ".api",
    "inspect": ".api",
    "preview": ".api",
    "status": ".reports",
    "compare": ".reports",
    "serve": ".serving",
    "sweep": ".api",
    "verify": ".api",
}
_MODULES = ("families", "layers", "objectives", "sharding")
__all__ = [*_HOMES, *_MODULES]

if TYPE_CHECKING:
    from . import families as families
    from . import layers as layers
    from . import objectives as objectives
    from . import sharding as sharding
    from .api import decode as decode
    from .api import evaluate as evaluate
    from .api import export as export
    from .api import infer as infer
    from .api import inspect as inspect
    from .api import preview as preview
    from .api import sweep as sweep
    from .api import train_and_evaluate as train_and_evaluate
    from .api import verify as verify
    from .predictor import Predictor as Predictor
    from .registry import get_model as get_model
    from .registry import register as register
    from .reports import compare as compare
    from .reports import status as status
    from .runner import InferenceRunner as InferenceRunner
    from .serving import serve as serve
    from .trainer.config.experiment import Experiment as Experiment
    from .trainer.config.knobs import Role as Role
    from .trainer.core.errors import UserError as UserError
    from .trainer.core.hook import Hook as Hook
    from .trainer.core.protocols import Dataset as Dataset
    from .trainer.core.protocols import Model as Model
    from .trainer.inference.engine import Engine as Engine
    from .trainer.loops.train import Trainer as Trainer
    from .trainer.models.config import Architecture as Architecture
    from .trainer.models.decoder import Decoder as Decoder
    from .trainer.models.families import register_family as register_family
    from .trainer.tasks.learner import Learner as Learner
    from .trainer.tasks.task import Task as Task


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
