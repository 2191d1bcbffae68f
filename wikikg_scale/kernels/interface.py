"""The `Kernels` protocol that every backend implements, and the types of its arguments and results.

Shapes: a batch has G groups. Each group has Q queries, which are scored against the same C candidates. d is the
embedding dimension. A slot is one use of an embedding in a batch, as a query entity, a target or a candidate, and S is
the number of slots. A row is an index into an embedding table; several slots can refer to the same row.

Indices are int64, with -1 for padding. All tensors are contiguous.
"""

from enum import IntEnum
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from wikikg_scale.kernels.form import Form, Operator
from wikikg_scale.kernels.neighbourhoods import EncoderKernels
from wikikg_scale.losses import Loss, LossSettings


class Operands(NamedTuple):
    """The relation parameters that each group uses for its prediction side. Each has shape [G, d]."""

    query: Tensor
    offset: Tensor
    candidate: Tensor


class QueryGroups(NamedTuple):
    """Groups of queries. The queries of a group share one set of operands and one list of candidates.

    A query embedding is `operator(query_entity, operands.query) + operands.offset`. It is compared with
    `operator(x, operands.candidate)`, where x is the embedding of its target or of one of its group's candidates.
    """

    operands: Any  # `Operands` when passed to the kernels
    pair_embeddings: Tensor  # [*, d]
    query_entity: Tensor  # [G, Q] indices into pair_embeddings; padding scores 0
    target: Tensor  # [G, Q] indices into pair_embeddings; padding wherever query_entity is
    candidate_embeddings: Tensor  # [*, d]
    candidate_ids: Tensor  # [G, C]; each selects row `id - first_row`, and scores 0 if that is out of range
    first_row: int = 0


class Scores(NamedTuple):
    """Scores of targets and candidates (negated distances or dot products), or their gradients."""

    positive: Tensor  # [G, Q]
    negative: Tensor  # [G, Q, C]


class Gradients(NamedTuple):
    """Gradients with respect to the operands and to each slot's embedding.

    `slots` lists the query entities, then the targets, then the candidates, then any extra rows that the caller
    requested. Its values are undefined at padding and in the extra rows.
    """

    operands: Operands
    slots: Tensor  # [2GQ + GC + extra_row_count, d]


class OperandSpec(NamedTuple):
    """Specifies how each operand is computed from the parameters of a relation.

    `terms[side, operand]` holds the four fields of a `form.OperandTerm`.
    """

    terms: Tensor  # [2, 3, 4] int64
    number_type: Operator  # the element type that `unit` and `conjugate` operate on


class NormRegulariser(NamedTuple):
    """L2 and N3 regularisation weights.

    The penalty of an embedding is `l2 * sum(m^2) + n3 * sum(m^3)`, where m ranges over the moduli of its elements. Each
    element has `block_count` real components: 1 if real, 2 if complex and 4 if a quaternion.
    """

    l2: float = 0.0
    n3: float = 0.0
    block_count: int = 1

    def compute_penalty(self, embeddings: Tensor) -> Tensor:
        """Compute the penalty [...] of `embeddings` [..., d]."""
        squared_moduli = embeddings.unflatten(-1, (self.block_count, -1)).square().sum(-2)
        return (self.l2 * squared_moduli + self.n3 * squared_moduli**1.5).sum(-1)


class Spans(NamedTuple):
    """A sorted list of entity ids for each query: that of query (g, q) is `values[begin[g, q] : end[g, q]]`."""

    values: Tensor  # int32
    begin: Tensor
    end: Tensor


class LossInputs(NamedTuple):
    """The inputs of the loss other than the scores."""

    loss: Loss
    settings: LossSettings
    candidate_ids: Tensor  # [G, C]: entity ids of the candidates, which may differ from their row indices
    known_targets: Spans  # for each query, the entities that must not count as negatives
    weight: Tensor  # [G, Q]: weight of each query's loss; 0 at padding
    log_prior: Tensor  # [G, C]: log of each negative's weight

    def compute_losses(self, scores: Scores, is_included: Tensor) -> Tensor:
        """Compute each query's weighted loss [G, Q] over the negatives for which `is_included` [G, Q, C] is true."""
        return self.weight * self.loss(*scores, self.log_prior.exp()[:, None] * is_included, self.settings)


class SortedSlots(NamedTuple):
    """Slots in a stable sort by table row, with padding first. Both tensors have shape [..., S]."""

    rows: Tensor
    slots: Tensor


class RowState(NamedTuple):
    """An embedding table of N rows with its optimiser state."""

    weights: Tensor  # [N, d]
    exp_avg: Tensor  # first moment: [N, d] for Adam, [N, 0] for the row-wise optimiser
    exp_avg_sq: Tensor  # second moment: [N, d] for Adam, [N, 1] for the row-wise optimiser
    last_step: Tensor  # [N] int32: the step at which each row was last updated, or 0 if never

    def get_checkpoint_arrays(self, prefix: str) -> dict[str, Tensor]:
        """Return the non-empty arrays by checkpoint key. The keys are part of the checkpoint format."""
        arrays = {"weights": self.weights, "first": self.exp_avg, "second": self.exp_avg_sq, "last": self.last_step}
        return {f"{prefix}.{key}": array for key, array in arrays.items() if 0 not in array.shape[1:]}


class ScheduleColumn(IntEnum):
    """The columns of `OptimiserParams.schedule`, whose row t describes step t. Steps count from 1."""

    LEARNING_RATE = 0
    BIAS_CORRECTION1 = 1  # 1 - beta1^age
    BIAS_CORRECTION2 = 2  # 1 - beta2^age
    RESET_STEP = 3  # steps completed when the moments were last reset; age = t - reset_step
    DRIFT = 4  # total displacement per unit of step t's m / sqrt(v), over all later steps until the next reset
    DRIFT_EPSILON = 5  # the same per unit of m / epsilon
    BETA1_POWER = 6  # beta1^t
    BETA2_POWER = 7  # beta2^t, clamped above 0


class OptimiserParams(NamedTuple):
    """The hyperparameters of an optimiser step.

    Values that change between steps are stored on the device, so that a CUDA graph can replay the step.
    """

    schedule: Tensor  # [step_count + 1, len(ScheduleColumn)] float64
    completed_steps: Tensor  # [1] int64; an update performs step `completed_steps + 1`
    epsilon: float
    learning_rate_scale: float = 1.0  # multiplies the scheduled learning rate
    weight_decay: float = 0.0  # adds `weight_decay * weights` to the gradient for each step since the row's last update


class Kernels(EncoderKernels, Protocol):
    """A backend: a module that defines these functions. `reference.py` specifies their results."""

    def make_operands(self, spec: OperandSpec, relations: Tensor, relation: Tensor, side: Tensor) -> Operands:
        """Compute each group's operands from `relations` [R, parts, d], given its `relation` [G] and `side` [G]."""

    def make_operands_backward(
        self, spec: OperandSpec, relations: Tensor, relation: Tensor, side: Tensor, gradient: Operands
    ) -> Tensor:
        """Backpropagate `gradient` through `make_operands` to each group's relation parameters [G, parts, d]."""

    def compute_scores(self, form: Form, groups: QueryGroups) -> Scores:
        """Score targets and candidates. Equal embeddings get bitwise equal scores, so that ranking detects ties."""

    def compute_scores_backward(
        self, form: Form, groups: QueryGroups, gradient: Scores, extra_row_count: int = 0
    ) -> Gradients:
        """Backpropagate the scores' `gradient`. The slot gradients are followed by `extra_row_count` unused rows."""

    def compute_loss_and_gradients(
        self, form: Form, groups: QueryGroups, inputs: LossInputs, extra_row_count: int = 0
    ) -> tuple[Tensor, Gradients]:
        """Compute each query's weighted loss [G, Q] and the gradients of their sum.

        `inputs.loss` must be the self-adversarial or the softmax loss.
        """

    def mask_known_targets(self, negative: Tensor, candidate_ids: Tensor, known_targets: Spans) -> None:
        """Set `negative` [G, Q, C] to -inf, in place, where `candidate_ids` [G, C] is a known target of the query."""

    def add_regularisation(
        self, regulariser: NormRegulariser, groups: QueryGroups, weight: Tensor, losses: Tensor, gradients: Gradients
    ) -> None:
        """Add the norm penalty to `losses` [G, Q] and its gradient to `gradients`, in place.

        Each query is penalised for its query entity, its target and its operands, in proportion to `weight` [G, Q].
        """

    def count_higher_scores(self, scores: Scores) -> Tensor:
        """Count the negatives that score above the positive twice, and those that tie once. Returns [G, Q] int64."""

    def sort_indices(self, indices: Tensor) -> SortedSlots:
        """Sort the slots of `indices` [..., S] by table row, along the last axis."""

    def apply_adam_catch_up(self, state: RowState, order: SortedSlots, params: OptimiserParams) -> None:
        """Apply the zero-gradient Adam steps that the rows in `order` skipped, up to `params.completed_steps`.

        Only the weights are updated. So either `apply_adam_update` must follow on the same rows, or `state.weights`
        must be a copy.
        """

    def apply_adam_update(
        self, state: RowState, order: SortedSlots, slot_gradients: Tensor, params: OptimiserParams
    ) -> None:
        """Sum `slot_gradients` [S, d] by row and apply one Adam step. The rows must have been caught up."""

    def apply_row_wise_update(
        self, state: RowState, order: SortedSlots, slot_gradients: Tensor, params: OptimiserParams
    ) -> None:
        """Sum `slot_gradients` [S, d] by row and apply one step with no momentum and one second moment per row."""

    def sum_rows(self, row_count: int, order: SortedSlots, slot_gradients: Tensor) -> Tensor:
        """Sum `slot_gradients` [S, d] by row. Returns [row_count, d]."""

    def hash_counters(self, key: int, counter: Tensor) -> Tensor:
        """Apply `hashing.hash_counters` elementwise."""

    def permute_indices(self, key: Tensor, position: Tensor, size: Tensor) -> Tensor:
        """Apply `hashing.permute_indices` elementwise to tensors of the same shape."""

    def fill_uniform(self, key: int, ids: Tensor, bound: float, out: Tensor) -> None:
        """Fill `out` [len(ids), d] uniformly in (-bound, bound). Each row depends only on `key` and its id."""
