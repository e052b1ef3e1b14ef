"""A model that reads a whole text at once, and fills in masked tokens, as BERT does."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..core.errors import UserError
from ..core.protocols import Batch, Metrics
from ..kernels.activations import activate
from ..layers import Context, Linear, weight
from .config import Architecture
from .transformer import Transformer


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderArchitecture(Architecture):
    """Its blocks are not causal."""

    causal: bool = False
    token_types: int = 2
    """Rows of the table that tells the two texts of a pair apart. A single text takes the first."""
    predicts_tokens: bool = True
    """Whether it has the head for masked tokens."""


class Encoder(Transformer):
    """`targets` are the tokens that stood where `inputs` has masks. A padded batch needs
    `segment_ids`."""

    @property
    def arch(self) -> EncoderArchitecture:
        assert isinstance(self.config.architecture, EncoderArchitecture)
        return self.config.architecture

    def setup(self) -> None:
        super().setup()
        config, width = self.config, self.arch.model_dim
        shape = self.arch.token_types, width
        self.type_table = weight(self, "token_types", shape, (None, "embed"), config.init_std)
        self.embedding_norm = config.norm.clone()
        self.output_dense = Linear(width, ("embed", None), True, config.init_std, config.dtype)
        self.output_norm = config.norm.clone()
        if self._has_token_head():
            self.token_bias = weight(self, "output_bias", (self.arch.vocab_size,), ("vocab",))

    def embed_tokens(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        x = super().embed_tokens(tokens, positions) + jnp.float32(self.type_table[0])
        return self.embedding_norm(x)

    def normalize(self, x: jax.Array) -> jax.Array:
        """Each block ends with a norm of its own."""
        return x

    def logits(self, hidden: jax.Array) -> jax.Array:
        if not self._has_token_head():
            raise UserError(
                "This encoder was saved without a head for masked tokens, so it has no loss. Use "
                "--mode=infer --method=embed, or hf.Classifier."
            )
        x = self.output_norm(activate(self.arch.activation, self.output_dense(hidden)))
        return super().logits(x) + self.token_bias

    def compute_loss(self, predictions: Batch, batch: Batch) -> tuple[Metrics, Batch]:
        if self.is_initializing() and not self._has_token_head():
            return {"loss": (predictions["hidden"].sum(), 1)}, {}
        return super().compute_loss(predictions, batch)

    def predict(self, batch: Batch) -> Batch:
        """`infer` embeds by default."""
        return self.embed(batch)

    @nn.nowrap
    def rows_at_once(self, batch: Batch) -> int | None:
        """Encoders are narrow, so with fewer rows the threads would often wait between kernels."""
        rows = super().rows_at_once(batch)
        return rows and 2 * rows

    @nn.nowrap
    def _has_token_head(self) -> bool:
        return self.arch.predicts_tokens

    @nn.nowrap
    def _complete(self, context: Context, tokens: jax.Array) -> Context:
        return context.without_padding()
