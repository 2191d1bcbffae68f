"""The Python API of a trained run. The commands that use a run are thin wrappers around it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, wraps
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, TypeVar

import numpy as np
import pyarrow as pa

from wikikg_scale.config.parsing import load_config, load_settings
from wikikg_scale.config.schema import ResolvedConfig
from wikikg_scale.config.settings import Settings, settings_to_config
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.distributed.stop import listen_for_stop
from wikikg_scale.errors import UserError, require
from wikikg_scale.evaluation.config import EvaluationProtocol, Sides
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.graph.triples import Triples
from wikikg_scale.inference.dgl_graphs import to_dgl_graph
from wikikg_scale.inference.loaded_run import LoadedRun
from wikikg_scale.inference.pickling import migrate_state, restore_run, serialize_model
from wikikg_scale.inference.predictor import Predictor
from wikikg_scale.inference.split_evaluation import SplitEvaluation
from wikikg_scale.inference.torch_module import ScoreModule
from wikikg_scale.machine.config import RuntimeConfig
from wikikg_scale.machine.process import set_temporary_environment
from wikikg_scale.machine.runtime import create_runtime, open_distributed_runtime, use_device, use_device_and_threads
from wikikg_scale.queries.options import Choice
from wikikg_scale.queries.reader import LabelledQueries, read_queries
from wikikg_scale.runs.reader_settings import resolve_reader_config
from wikikg_scale.runs.task import EvaluationFilter

if TYPE_CHECKING:
    from wikikg_scale.curation.probability import ProbabilityModel
    from wikikg_scale.inference.triple_ranking import RankedTriples

Location = str | PathLike[str]
"""A file system path."""
Labels = str | int | Iterable[str] | Iterable[int]
"""One label, or a list, array or Series of them."""
Table = Any
"""A DataFrame or an Arrow table."""
ReaderOptions = PrepareConfig | Mapping[str, Any] | None
"""How to read a file, such as `{"encoding": "cp1252"}`. Unset settings come from the run's source, where they fit."""
P = ParamSpec("P")
T = TypeVar("T")


def _use_runtime(method: Callable[Concatenate["TrainedModel", P], T]) -> Callable[Concatenate["TrainedModel", P], T]:
    """Decorate a method to run with the model's device and thread count, and to restore the process's afterwards."""

    @wraps(method)
    def wrapper(model: "TrainedModel", /, *arguments: P.args, **options: P.kwargs) -> T:
        if model.runtime is None:
            return method(model, *arguments, **options)
        with use_device_and_threads(model.run.runtime.world.device, model.runtime.threads):
            return method(model, *arguments, **options)

    return wrapper


class TrainedModel:
    """A run's best weights, memory-mapped. A higher score is more plausible.

    `runtime` is None if the caller has already configured the process, as in a distributed evaluation.
    """

    def __init__(self, run: LoadedRun, runtime: RuntimeConfig | None = None) -> None:
        self.run = run
        self.path = run.directory.path
        # Read eagerly, because resuming the run renames the file.
        self._results = run.directory.read_matching_results(run.config)
        self.runtime = runtime
        with suppress(UserError):  # a corrupt reranker raises when it is first used
            run.stored_reranker  # noqa: B018  # memory-mapped eagerly, because resuming the run replaces its files

    def __getstate__(self) -> dict[str, Any]:
        return serialize_model(self.run, self._results, self.runtime)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._state = migrate_state(state)
        self.path = Path(self._state["path"])
        self._results = self._state["results"]
        self.runtime = self._state["runtime"] and RuntimeConfig(**self._state["runtime"])

    @cached_property
    def run(self) -> LoadedRun:
        """The run of an unpickled model, opened on first use: a `multiprocessing.Pool` hangs if unpickling raises."""
        return restore_run(self._state, self.runtime or RuntimeConfig())

    def __repr__(self) -> str:
        model = self.config.model
        return f"<TrainedModel {self.path}: {model.score}, {model.encoder} encoder, width {model.width}>"

    @property
    def config(self) -> ResolvedConfig:
        return self.run.config

    @property
    def graph(self) -> Graph:
        return self.run.graph

    @property
    def results(self) -> dict[str, Any]:
        """The run's `results.json`."""
        directory = self.run.directory
        if results := directory.read_matching_results(self.config) or self._results:
            return results
        require(
            directory.results_path.exists(),
            f"{self.path} is not finished, so it has no results. Train again to resume it.",
        )
        return directory.read_metrics_file(directory.results_path)

    @cached_property
    def _predictor(self) -> Predictor:
        run = self.run
        return Predictor(
            self.graph,
            run.build_scorer(mapped=True),
            run.weights_checksum,
            lambda: run.pipeline,
            run.describe_missing_reranker,
            self._compute_probabilities,
        )

    @cached_property
    def _probability_model(self) -> "ProbabilityModel | None":
        from wikikg_scale.curation.probability_fitting import load_probability_model

        return load_probability_model(self.run, self._predictor.scorer)

    def _compute_probabilities(self, triples: Triples) -> np.ndarray:
        model = self._probability_model
        return model.compute_probabilities(triples) if model else np.full(triples.size, np.nan)

    @_use_runtime
    def predict(
        self,
        head: Labels | Table | None = None,
        relation: Labels | None = None,
        tail: Labels | None = None,
        *,
        k: int = 10,
        among: Labels | None = None,
        among_answers: bool = False,
        keep_known: bool = False,
        keep_self: bool = False,
        evidence: bool = True,
        min_probability: float | None = None,
        approximate: bool = False,
        skip_unknown: bool = False,
    ) -> pa.Table:
        """Predict the top `k` tails, heads or relations, given the other two.

        Pass lists of labels, or a DataFrame or Arrow table as the only argument, for a batch of queries.
        `Choice` describes the options.

        Returns:
            The columns query (from 0), rank (from 1), head, relation, tail and score; display names where the
            graph has them; probability if the reranker is used; and known (the split) with `keep_known`.
        """
        choice = Choice(
            k, among, among_answers, keep_known, keep_self, evidence, min_probability, approximate, skip_unknown
        )
        if _is_single_table(head, relation, tail):
            return pa.concat_tables(self.predict_each(head, choice))
        return pa.concat_tables(self._predictor.predict([LabelledQueries.from_labels(head, relation, tail)], choice))

    def predict_each(
        self, queries: Any, choice: Choice | None = None, prepare: ReaderOptions = None
    ) -> Iterator[pa.Table]:
        """Stream `predict`'s tables for a file, DataFrame or list of queries, which may mix heads and tails.

        `prepare` sets how to read them, such as `{"columns": "3,2,1"}`.
        """
        return self._stream_tables(self._predictor.predict(self._read_queries(queries, prepare), choice or Choice()))

    @_use_runtime
    def score(
        self,
        head: Labels | Table,
        relation: Labels | None = None,
        tail: Labels | None = None,
        *,
        evidence: bool = True,
        min_probability: float | None = None,
        skip_unknown: bool = False,
    ) -> pa.Table:
        """Score one triple, lists of labels, or a table of triples.

        Returns:
            The columns head, relation, tail, score and known; and if the reranker is used, the probability that
            `discover` gives the triple, which is null outside what it is fitted on.
        """
        choice = Choice(evidence=evidence, min_probability=min_probability, skip_unknown=skip_unknown)
        is_table = _is_single_table(head, relation, tail)
        blocks = self._read_queries(head, None) if is_table else [LabelledQueries.from_labels(head, relation, tail)]
        return pa.concat_tables(self._predictor.score(blocks, choice))

    def score_each(
        self,
        triples: Any,
        prepare: ReaderOptions = None,
        *,
        evidence: bool = True,
        min_probability: float | None = None,
        skip_unknown: bool = False,
    ) -> Iterator[pa.Table]:
        """Stream `score`'s tables for a file, DataFrame or list of triples."""
        choice = Choice(evidence=evidence, min_probability=min_probability, skip_unknown=skip_unknown)
        return self._stream_tables(self._predictor.score(self._read_queries(triples, prepare), choice))

    @_use_runtime
    def explain(self, head: str | int, relation: str | int, tail: str | int, *, k: int = 5) -> pa.Table:
        """List the `k` paths and similar entities that support a triple most, with a row per cited training triple.

        Returns:
            The columns reason (from 1), type, weight, holds, out_of and text; and the cited head, relation and tail.
            weight is the contribution to the logit, and holds / out_of is the precision in the training graph.
        """
        return self._predictor.explain(LabelledQueries.from_labels(head, relation, tail), Choice(k).k)

    @_use_runtime
    def discover(
        self, k: int = 100, relation: Labels | None = None, *, keep_known: bool = False, reasons: bool = False
    ) -> pa.Table:
        """List the `k` most probable missing triples. With `keep_known`, held-out triples count as missing.

        Returns:
            The columns rank, head, relation, tail, score and probability; known and reason if requested.
        """
        from wikikg_scale.curation.commands import discover_triples

        return discover_triples(self.run, self._predictor, Choice(k).k, relation, keep_known, reasons)

    @_use_runtime
    def audit(self, k: int = 100, relation: Labels | None = None, *, reasons: bool = False) -> pa.Table:
        """List the `k` stored triples that are most likely to be wrong.

        Returns:
            The columns rank, head, relation, tail, score, suspicion (the probability of an error) and known; reason
            if requested.
        """
        from wikikg_scale.curation.commands import audit_triples

        return audit_triples(self.run, self._predictor, Choice(k).k, relation, reasons)

    @set_temporary_environment()
    def fit_evidence(self, **settings: Any) -> "TrainedModel":
        """Fit this finished run's reranker and reload the run. `settings` are keys of the section `evidence`."""
        from wikikg_scale.orchestration.finalization import refit_reranker

        overrides = load_settings(settings={"evidence": settings}) | {"prepare.cache": self.graph.cache_directory}
        runtime = self.runtime or RuntimeConfig()
        with listen_for_stop() as stop, open_distributed_runtime(runtime) as opened_runtime:
            refit_reranker(self.path, overrides, opened_runtime, stop)
        return load(self.path, runtime)

    @_use_runtime
    def nearest(self, entity: Labels, *, k: int = 10, among: Labels | None = None, keep_self: bool = False) -> pa.Table:
        """Find the `k` nearest entities by cosine similarity. The columns are rank, entity, neighbour, similarity."""
        return self._predictor.find_nearest(entity, Choice(k, among, keep_self=keep_self))

    @_use_runtime
    def embed(self, entities: Labels) -> np.ndarray:
        """Return float32 embeddings [entities, embedding_dim], or [embedding_dim] for a single label."""
        embeddings = self._predictor.get_embeddings(entities)
        return embeddings[0] if isinstance(entities, str | int | np.integer) else embeddings

    @_use_runtime
    def evaluate(
        self,
        protocol: EvaluationProtocol | None = None,
        *,
        triples: Any = None,
        relation: Labels | None = None,
        side: Sides | None = None,
        among: Labels | None = None,
        among_answers: bool = False,
        skip_unknown: bool = False,
        prepare: ReaderOptions = None,
        evidence: bool = True,
    ) -> dict[str, Any]:
        """Return `protocol`, `valid` and `test`, as in `results.json`; or for `triples`, their metrics as `given`.

        The default is the run's protocol and task. `relation`, `side`, `among` and `among_answers` replace that task.

        Args:
            protocol: `ogb` or `filtered`.
            triples: A file, DataFrame or list. Those that the run was trained on are counted and skipped.
            relation: Rank only the triples of these relations.
            side: The side to predict.
            among: The only candidates. A triple whose target is not one of them is counted and skipped.
            among_answers: Restrict the candidates to the entities on that side of the relation in training.
            skip_unknown: Count and log the labels in `triples` that the graph lacks, instead of raising.
            prepare: How to read `triples`.
            evidence: Add `with_evidence` for the held-out splits, if the run has a reranker.
        """
        task_filter = EvaluationFilter(relation, side, among, among_answers)
        if ranked := self._rank_given(triples, task_filter, protocol, skip_unknown, prepare):
            return ranked.build_results()
        evaluation = SplitEvaluation(self.run, protocol, self.run.resolve_task(task_filter))
        if evidence and (pipeline := self.run.pipeline):
            from wikikg_scale.orchestration.reranker import evaluate_with_reranker

            return evaluate_with_reranker(evaluation, pipeline)
        return evaluation.build_results(evaluation.compute_embedding_ranks())

    @_use_runtime
    def ranks(
        self,
        triples: Any = None,
        *,
        protocol: EvaluationProtocol | None = None,
        relation: Labels | None = None,
        side: Sides | None = None,
        among: Labels | None = None,
        among_answers: bool = False,
        skip_unknown: bool = False,
        prepare: ReaderOptions = None,
    ) -> pa.Table:
        """Return the ranks before reranking of `triples`, or by default of each held-out triple with its `split`.

        Returns:
            The columns head, relation, tail, head_rank and tail_rank; and left_out, which says why a rank is null.
        """
        from wikikg_scale.inference.triple_ranking import rank_held_out_triples

        task_filter = EvaluationFilter(relation, side, among, among_answers)
        if ranked := self._rank_given(triples, task_filter, protocol, skip_unknown, prepare):
            return ranked.to_table()
        return rank_held_out_triples(self.run, task_filter, protocol)

    def _rank_given(
        self,
        triples: Any,
        task_filter: EvaluationFilter,
        protocol: EvaluationProtocol | None,
        skip_unknown: bool,
        prepare: ReaderOptions,
    ) -> "RankedTriples | None":
        from wikikg_scale.inference.triple_ranking import rank_given_triples

        if triples is None:
            require(not skip_unknown and prepare is None, "skip_unknown and prepare have no effect without triples.")
            return None
        return rank_given_triples(
            self.run, triples, self._resolve_query_config(triples, prepare), task_filter, protocol, skip_unknown
        )

    @_use_runtime
    def export(self, out: Location, format: Literal["parquet", "npy", "projector"] = "parquet") -> Path:
        """Write the embeddings to a new directory, and return its path."""
        from wikikg_scale.inference.export import export_embeddings  # Parquet is slow to load

        output_directory = Path(out).expanduser()
        export_embeddings(self.run, output_directory, format)
        return output_directory

    @_use_runtime
    def with_new_entities(
        self,
        triples: Any = None,
        *,
        valid: Any = None,
        test: Any = None,
        alone: bool = False,
        prepare: ReaderOptions = None,
    ) -> "TrainedModel":
        """Return a model with the new entities of `triples`, embedded from those edges without training.

        Args:
            triples: A file, DataFrame or list. The run must have the attention encoder and know their relations.
            valid: Triples for `evaluate`, instead of the run's held-out splits, which remain in the filter.
            test: As `valid`.
            alone: Keep only the entities that are in these triples, as for the inference graph of an inductive split.
            prepare: How to read them, such as `{"encoding": "cp1252"}`; and any new entities' `features`.
        """
        from wikikg_scale.inference.inductive import embed_new_entities  # it imports the training code

        held_out = {split: source for split, source in (("valid", valid), ("test", test)) if source is not None}
        run = embed_new_entities(self.run, triples, held_out, alone, _load_reader_settings(prepare))
        return TrainedModel(run, self.runtime)

    @set_temporary_environment()
    def update(self, triples: Any, out: Location, **settings: Any) -> "TrainedModel":
        """Add `triples` to the graph and fine-tune this run's weights with its settings, as a new run in `out`.

        `triples` is a file, DataFrame or list, and `settings` are as for `train`. Held-out triples stay held out.
        """
        from wikikg_scale.orchestration.train import train
        from wikikg_scale.warm_start.update import plan_update

        run_settings, graph = plan_update(self.path, triples, load_settings(settings={**settings, "out": out}))
        return load(train(run_settings, graph).path, settings_to_config(run_settings).runtime)

    @_use_runtime
    def to_dgl(self, like: Any = None) -> Any:
        """Return a DGLGraph with `embedding` and `trained` in its node data. An untrained node has zeros.

        It is a copy of `like`, the DGLGraph that was trained on; or else the training triples, with the ids of
        `export` and the relation in `etype`.
        """
        return to_dgl_graph(self.graph, self.run.build_scorer(mapped=True), like)

    @_use_runtime
    def to_torch(self) -> ScoreModule:
        """Return an `nn.Module` with a copy of the weights, whose `forward(head, relation, tail)` scores ids."""
        return ScoreModule(self.graph, self.run.build_scorer(mapped=True), self.config.model.score)

    def _read_queries(self, source: Any, prepare: ReaderOptions) -> Iterator[LabelledQueries]:
        predictor = self._predictor
        yield from read_queries(
            source, predictor.entities, predictor.relations, self._resolve_query_config(source, prepare)
        )

    def _resolve_query_config(self, source: Any, prepare: ReaderOptions) -> PrepareConfig:
        return resolve_reader_config(self.config, self.graph, source, _load_reader_settings(prepare), "queries")

    def _stream_tables(self, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        """Yield `tables`. The model's runtime applies only while a table is being computed."""
        while (table := self._compute_next_table(tables)) is not None:
            yield table

    @_use_runtime
    def _compute_next_table(self, tables: Iterator[pa.Table]) -> pa.Table | None:
        return next(tables, None)


def _is_single_table(head: Any, relation: Any, tail: Any) -> bool:
    return hasattr(head, "columns") and relation is None and tail is None


def _load_reader_settings(prepare: ReaderOptions) -> Settings:
    """Return the explicit settings. Those of a `PrepareConfig` are the fields that differ from their defaults."""
    if isinstance(prepare, PrepareConfig):
        prepare = {name: value for name, value in vars(prepare).items() if value != getattr(PrepareConfig, name)}
    return load_settings(settings={"prepare": prepare}) if prepare else {}


def load(run: Location, runtime: RuntimeConfig | Mapping[str, Any] | None = None) -> TrainedModel:
    """Open a run in this process, on a GPU if there is one. `runtime` holds settings such as `{"device": "cpu"}`."""
    if not isinstance(runtime, RuntimeConfig):
        runtime = load_config(settings={"runtime": runtime or {}}).runtime
    opened = create_runtime(runtime)
    with use_device(opened.world.device):
        return TrainedModel(LoadedRun.open(Path(run), opened), runtime)
