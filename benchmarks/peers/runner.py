"""Run a peer library in its own virtual environment, or wikikg-scale in this process, on one graph."""

import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import measure
from benchmarks.peers.job import Job
from wikikg_scale.evaluation.metrics import compute_rank_metrics, compute_split_ranks
from wikikg_scale.graph.prepared import SPLITS, Graph
from wikikg_scale.machine.runtime import Runtime
from wikikg_scale.retrieval.embedding_scorer import EmbeddingScorer
from wikikg_scale.scores.backends import create_score_backend
from wikikg_scale.scores.catalogue import SCORES
from wikikg_scale.scores.layout import RelationLayout
from wikikg_scale.tables.vectors import RowBlock, StoredVectors

ROOT = Path(__file__).parent.parent.parent


def install_peers(environment: Path) -> Path:
    """Install the peer libraries and our PyTorch version into the venv `environment`, and return its interpreter."""
    python = environment / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    for requirements in (
        [f"torch=={torch.__version__.split('+')[0]}"],
        ["-r", str(Path(__file__).with_name("requirements.txt"))],
    ):
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
    return python


@dataclass(frozen=True)
class BenchmarkRunner:
    graph: Graph
    runtime: Runtime
    python: Path  # interpreter of the peers' virtual environment
    directory: Path  # for temporary files

    def run_peer(self, name: str, settings: dict[str, Any]) -> Job:
        splits = {split: np.column_stack(self.graph.triples(split)).astype(np.int64) for split in SPLITS}
        directory = Path(tempfile.mkdtemp(dir=self.directory)) / name
        job = Job(directory, self.graph.num_entities, self.graph.num_relations, splits, settings)
        job.write()
        subprocess.run([self.python, "-m", f"benchmarks.peers.run_{name}", directory], check=True, cwd=ROOT)
        return job

    def measure_training(self, recipe: str | None, settings: dict[str, Any], step_count: int) -> float:
        """Measure triples per second after the first step, as in `results.json`."""
        config = measure.load_recipe(recipe, self.graph, settings | {"train.steps": step_count + 1})
        train_step = measure.create_train_step(config, self.graph, self.runtime)
        return measure.measure_training_throughput(train_step, warmup_steps=1, step_count=step_count)

    def measure_evaluation(self, score: str, entities: np.ndarray, relations: np.ndarray) -> dict[str, float]:
        """Compute filtered test metrics for a peer's weights, which include inverse relations, and time a warm pass."""
        world, kernels = self.runtime
        layout = RelationLayout(SCORES[score], entities.shape[1], inverse=True)
        comparator = create_score_backend(layout, kernels, world.device)
        embeddings = StoredVectors([RowBlock(0, torch.as_tensor(entities))])
        scorer = EmbeddingScorer(comparator, torch.as_tensor(relations), embeddings, kernels, world)
        rows = np.arange(self.graph.triples("test").size)

        def compute_metrics() -> dict[str, float]:
            return compute_rank_metrics(compute_split_ranks(scorer, self.graph, "filtered", "test", rows))

        return compute_metrics() | {"seconds": measure.time_call(compute_metrics)}
