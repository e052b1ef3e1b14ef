"""Any method of a trained model, from Python."""

from collections.abc import Callable
from typing import Any

from .start import Folder, Model, begin_with_knobs
from .trainer.config import values
from .trainer.core.protocols import Tree
from .trainer.inference.method_runner import Method, MethodRunner, cast_floats, drop_all
from .trainer.loops import follow


class InferenceRunner:
    """A job's best or newest weights, without the optimizer. Other keywords are flags or knobs.

    `dtype` is that of float weights and inputs. A partition is `full` (rows over all devices),
    `batch` (over the batch axes), `replicated`, a `PartitionSpec`, or a prefix tree of these.
    """

    def __init__(
        self,
        model: Model,
        job_log_dir: Folder = None,
        *,
        dtype: Any = None,
        input_partition: Tree = "full",
        output_partition: Tree = "batch",
        **flags_and_knobs: Any,
    ) -> None:
        experiment, launch = begin_with_knobs(model, job_log_dir, flags_and_knobs)
        name = getattr(dtype, "__name__", None) or (dtype and str(dtype))
        self._dtype = values.check("dtype", name, values.FloatName | None)
        if "dtype" in experiment.knobs() and name in ("float32", "bfloat16"):
            experiment.set_from_text("dtype", name)
        session, weights = follow.open_weights(experiment, launch, self._dtype)
        self.model, self.mesh = session.task.model, session.backend.mesh
        self.params, self.step = cast_floats(weights.params, self._dtype), weights.step
        self._state = weights.model_state
        self._key, self._partitions = weights.key, (input_partition, output_partition)

    def create_method_runner(
        self,
        *,
        method: str,
        prng_key: Any = None,
        drop_module_outputs: Callable[[str], bool] | None = None,
        **kwargs: Any,
    ) -> MethodRunner:
        """Compiles `model.method(batch, **kwargs)`. `drop_module_outputs` gets the path of each
        intermediate, such as `encoder/layer_0/mlp/__call__`; by default all are dropped."""
        function = Method(self.model, method, kwargs, drop_module_outputs or drop_all)
        key = self._key if prng_key is None else prng_key
        return MethodRunner(
            function,
            {"params": self.params, **self._state},
            key,
            self.mesh,
            self._partitions,
            self._dtype,
        )
