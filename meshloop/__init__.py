"""meshloop: train, evaluate and decode registered JAX experiments."""

import importlib
import pathlib
from typing import TYPE_CHECKING, Any

# In a checkout, `configs`, `registry` and `trainer` lie beside this folder, not inside it.
_here = pathlib.Path(__file__).parent
if not (_here / "trainer").is_dir():
    __path__.append(str(_here.parent))

# Names load on first use, so that `--help` does not wait for JAX.
_HOMES = {
    "register": ".registry",
    "get_model": ".registry",
    "Experiment": ".trainer.loops.experiment",
    "Role": ".trainer.core.knobs",
    "Dataset": ".trainer.core.contracts",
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
    "serve": ".serving",
    "sweep": ".api",
    "verify": ".api",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from .api import decode as decode
    from .api import evaluate as evaluate
    from .api import export as export
    from .api import infer as infer
    from .api import inspect as inspect
    from .api import sweep as sweep
    from .api import train_and_evaluate as train_and_evaluate
    from .api import verify as verify
    from .predictor import Predictor as Predictor
    from .registry import get_model as get_model
    from .registry import register as register
    from .runner import InferenceRunner as InferenceRunner
    from .serving import serve as serve
    from .trainer.core.contracts import Dataset as Dataset
    from .trainer.core.errors import UserError as UserError
    from .trainer.core.knobs import Role as Role
    from .trainer.inference.engine import Engine as Engine
    from .trainer.loops.experiment import Experiment as Experiment
    from .trainer.models.decoder import Decoder as Decoder
    from .trainer.tasks.learner import Learner as Learner
    from .trainer.tasks.task import Task as Task


def __getattr__(name: str) -> Any:
    if name == "sharding":
        return importlib.import_module(".sharding", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
