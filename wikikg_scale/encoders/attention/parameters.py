"""Create the encoder's dense parameters, each with a fixed checkpoint key and a random stream of its own."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from wikikg_scale.tables.context import BuildContext

STREAM_NAMES = {
    "connection.tokens": "tokens",
    "connection.value": "token value",
    "connection.query": "token query",
    "connection.key": "token key",
    "pooling.output": "pooling output",
    "pooling.bias": "pooling bias",
    "pooling.attention": "pooling",
    "pooling.gates": "path gates",
    "fusion.value": "fusion value",
    "fusion.query": "fusion query",
    "fusion.key": "fusion key",
    "relations": "message relations",
    "layers.{}.own": "layer {} own",
    "layers.{}.neighbour": "layer {} neighbour",
    "layers.{}.relation": "layer {} relation",
    "layers.{}.next_relation": "layer {} next relation",
    "layers.{}.gates": "layer {} gates",
    "layers.{}.attention": "layer {} attention",
    "feed_forward.inner": "feed-forward inner",
    "feed_forward.outer": "feed-forward outer",
    "projection.matrix": "features",
}
"""Maps each parameter's checkpoint key to the name of the random stream that initialises it. `{}` is a layer index.

Changing a key breaks stored checkpoints, and changing a stream name changes the embeddings that a seed gives.
"""


@dataclass
class ParameterFactory:
    """Creates parameters. In each method, `key` is an entry of STREAM_NAMES, and `layer` fills in its layer index."""

    context: BuildContext
    matrices: list[nn.Parameter] = field(default_factory=list)  # `attention.matrix_gain` scales their learning rate
    checkpoint_keys: dict[nn.Parameter, str] = field(default_factory=dict)

    def create_embeddings(self, key: str, row_count: int, mean: float = 0.0, layer: int | None = None) -> nn.Parameter:
        """Create [row_count, d] embeddings, uniform within `mean` +- `model.initial`."""
        parameter = self._create_uniform(key, layer, row_count, self.context.width, self.context.init_bound)
        parameter.data += mean
        return parameter

    def create_matrix(
        self, key: str, input_dim: int, output_dim: int, scale: float = 1.0, layer: int | None = None
    ) -> nn.Parameter:
        """Create an [input_dim, output_dim] matrix that multiplies its input's root mean square by about `scale`."""
        self.matrices.append(self._create_uniform(key, layer, input_dim, output_dim, scale * (3 / input_dim) ** 0.5))
        return self.matrices[-1]

    def create_residual_matrix(self, key: str, layer: int | None = None) -> nn.Parameter:
        """Create a small [d, d] matrix that is a linear map's difference from the identity. See `apply_residual`."""
        return self.create_matrix(key, self.context.width, self.context.width, 0.01, layer)

    def _create_uniform(
        self, key: str, layer: int | None, row_count: int, column_count: int, bound: float
    ) -> nn.Parameter:
        parameter = nn.Parameter(
            self.context.create_uniform(STREAM_NAMES[key].format(layer), row_count, column_count, bound)
        )
        self.checkpoint_keys[parameter] = f"encoder.{key.format(layer)}"
        return parameter


def apply_residual(x: Tensor, residual_matrix: Tensor) -> Tensor:
    """Compute `x @ (I + residual_matrix)`."""
    return torch.addmm(x, x, residual_matrix)
