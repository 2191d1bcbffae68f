"""TransERR's published recipe in plain PyTorch with dense Adam: the baseline of the reported speedups."""

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from wikikg_scale.config.schema import ResolvedConfig
from wikikg_scale.graph.filter_index import load_frequency_weights
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.graph.triples import Side
from wikikg_scale.kernels.algebra import multiply, unit
from wikikg_scale.kernels.form import Operator


class BaselineTransERR(nn.Module):
    def __init__(self, graph: Graph, config: ResolvedConfig, device: torch.device) -> None:
        super().__init__()
        embedding_dim, bound = config.model.width, config.model.initial
        assert embedding_dim is not None and bound is not None and config.loss.margin is not None
        self.margin, self.temperature = config.loss.margin, config.loss.temperature
        self.entities = nn.Parameter(
            torch.empty(graph.num_entities, embedding_dim, device=device).uniform_(-bound, bound)
        )
        self.relations = nn.Parameter(
            torch.empty(graph.num_relations, 3 * embedding_dim, device=device).uniform_(-bound, bound)
        )

    def forward(self, query_entity: Tensor, relation: Tensor, candidate_ids: Tensor, side: Side) -> Tensor:
        """Compute scores [B, C] for `query_entity` [B], `relation` [B] and `candidate_ids` [B, C].

        All entity rows come from a single lookup, so the backward pass allocates only one dense gradient.
        """
        rows = nn.functional.embedding(torch.cat([query_entity[:, None], candidate_ids], 1), self.entities)
        head, tail = rows.split([1, candidate_ids.shape[1]], 1)[:: 1 if side == Side.TAIL else -1]
        head_rotation, translation, tail_rotation = self.relations[relation][:, None].chunk(3, -1)
        head = multiply(head, unit(head_rotation, Operator.QUATERNION), Operator.QUATERNION)
        tail = multiply(tail, unit(tail_rotation, Operator.QUATERNION), Operator.QUATERNION)
        return self.margin - (head + translation - tail).norm(p=1, dim=-1)

    def compute_loss(
        self, query_entity: Tensor, relation: Tensor, candidate_ids: Tensor, side: Side, weight: Tensor
    ) -> Tensor:
        """Compute the self-adversarial loss, weighted by `weight` [B]. Column 0 of `candidate_ids` is the target."""
        scores = self(query_entity, relation, candidate_ids, side)
        negative_weights = (scores[:, 1:] * self.temperature).softmax(1).detach()
        log_likelihood = logsigmoid(scores[:, 0]) + (negative_weights * logsigmoid(-scores[:, 1:])).sum(1)
        return -(weight * log_likelihood).sum() / weight.sum() / 2


class BaselineTrainer:
    """Trains `BaselineTransERR`. `compiled` enables `torch.compile` and fused Adam.

    Batches are sampled on the device, so sampling time is negligible.
    """

    def __init__(self, graph: Graph, config: ResolvedConfig, device: torch.device, compiled: bool = False) -> None:
        self.model = BaselineTransERR(graph, config, device)
        self.device = device
        assert config.sampling.batch is not None and config.optimiser.rate is not None
        self.batch_size, self.num_negatives = config.sampling.batch, config.sampling.negatives
        self.compute_loss = torch.compile(self.model.compute_loss) if compiled else self.model.compute_loss
        self.optimiser = torch.optim.Adam(self.model.parameters(), config.optimiser.rate, fused=compiled or None)
        self.triples = [torch.tensor(column, device=device) for column in graph.triples("train")]
        self.weights = torch.tensor(load_frequency_weights(graph), device=device)

    def step(self, step: int) -> None:
        side = Side(step % 2)
        rows = torch.randint(len(self.weights), (self.batch_size,), device=self.device)
        head, relation, tail = (column[rows].long() for column in self.triples)
        query_entity, target = (head, tail) if side == Side.TAIL else (tail, head)
        negatives = torch.randint(len(self.model.entities), (self.batch_size, self.num_negatives), device=self.device)
        self.optimiser.zero_grad()
        candidate_ids = torch.cat([target[:, None], negatives], 1)
        self.compute_loss(query_entity, relation, candidate_ids, side, self.weights[rows]).backward()
        self.optimiser.step()
