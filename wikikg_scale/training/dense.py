"""Optimise an encoder's dense parameters with DDP and Adam, on the tables' schedule and step counter."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from wikikg_scale.distributed.world import World
from wikikg_scale.encoders.encoder import Encoder
from wikikg_scale.tables.optimiser import RowOptimiser, create_adam_state, make_identity_order


def _sum_bucket(world: World, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Sum gradients over the ranks, as a DDP hook. DDP would average, but the loss is already normalised globally."""
    future = torch.futures.Future[Tensor]()
    future.set_result(world.all_reduce_sum(bucket.buffer()))
    return future


class DenseOptimiser:
    """Adam without weight decay, for the encoder's `nn.Parameter`s.

    Attributes:
        wrapped_encoder: The module to call in the forward pass: the encoder, wrapped in DDP if it has parameters and
            the run is distributed.
        states: Each parameter's weights and moments, by checkpoint key.
        optimisers: Each parameter's optimiser, by checkpoint key.
    """

    def __init__(self, encoder: Encoder, adam: RowOptimiser, world: World) -> None:
        self.parameters = encoder.get_checkpoint_parameters()
        self.states = {key: create_adam_state(parameter.detach()) for key, parameter in self.parameters.items()}
        self._orders = {key: make_identity_order(len(x.weights), world.device) for key, x in self.states.items()}
        self.optimisers = {
            key: adam.scale_learning_rate(encoder.gain(parameter)).replace_weight_decay(0)
            for key, parameter in self.parameters.items()
        }
        self.wrapped_encoder: nn.Module = encoder
        if world.has_process_group and self.parameters:
            self.wrapped_encoder = nn.parallel.DistributedDataParallel(
                encoder, process_group=world.group, init_sync=False, gradient_as_bucket_view=True
            )
            self.wrapped_encoder.register_comm_hook(world, _sum_bucket)

    def update_parameters(self) -> None:
        """Take one Adam step on every parameter, and clear its gradient."""
        for key, parameter in self.parameters.items():
            assert parameter.grad is not None, f"{key} has no gradient: Encoder.forward must use every parameter"
            state = self.states[key]
            self.optimisers[key].update(state, self._orders[key], parameter.grad.contiguous().view_as(state.weights))
            parameter.grad = None
