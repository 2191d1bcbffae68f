"""Time PyKEEN's training or evaluation. Runs in the peers' virtual environment, given a `Job` directory."""

import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pykeen.evaluation import RankBasedEvaluator
from pykeen.models import ComplEx, PairRE
from pykeen.training import LCWATrainingLoop, SLCWATrainingLoop, TrainingLoop
from pykeen.training.callbacks import TrainingCallback
from pykeen.triples import CoreTriplesFactory

from benchmarks.peers.job import Job

EVALUATION_BATCH_SIZES = 64, 256, 1024
PYKEEN_METRIC_NAMES = {"mrr": "inverse_harmonic_mean_rank", "mr": "arithmetic_mean_rank"} | {
    f"hits@{k}": f"hits_at_{k}" for k in (1, 3, 10)
}


class StopTraining(Exception):
    pass


class StepTimer(TrainingCallback):
    """Times `step_count` steps after one warm-up step, then stops training."""

    def __init__(self, step_count: int) -> None:
        super().__init__()
        self.step_count = step_count
        self.start_times: list[float] = []

    def pre_batch(self, **_: Any) -> None:
        self.start_times.append(time.perf_counter())
        if len(self.start_times) == self.step_count + 2:
            raise StopTraining


def train_steps(loop: TrainingLoop, triples: CoreTriplesFactory, batch_size: int, step_count: int) -> float:
    """Train for `step_count` timed steps, and return triples per second."""
    timer = StepTimer(step_count)
    with suppress(StopTraining):
        loop.train(triples, num_epochs=10**6, batch_size=batch_size, callbacks=timer, use_tqdm=False)
    return batch_size * step_count / (timer.start_times[-1] - timer.start_times[1])


@torch.no_grad()
def get_weights(model: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the embeddings in wikikg-scale's layout. In PyKEEN, relation 2r + 1 is the inverse of 2r."""
    tables = (x[0]() for x in (model.entity_representations, model.relation_representations))
    entities, relations = (torch.cat([x.real, x.imag], 1) for x in tables)
    return entities.detach().numpy(), relations.detach().unflatten(0, (-1, 2)).numpy()


def evaluate_model(
    model: ComplEx, test: torch.Tensor, filter_triples: list[torch.Tensor], batch_size: int
) -> dict[str, float]:
    start_time = time.perf_counter()
    evaluator = RankBasedEvaluator(
        metrics=["mrr", "mr", "hits@k", "hits@k", "hits@k"],
        metrics_kwargs=[{}, {}, {"k": 1}, {"k": 3}, {"k": 10}],
        add_defaults=False,
    )
    results = evaluator.evaluate(
        model,
        test,
        batch_size,
        additional_filter_triples=filter_triples,
        use_tqdm=False,
        do_time_consuming_checks=False,
    )
    seconds = time.perf_counter() - start_time
    return {"seconds": seconds} | {
        name: results.get_metric(f"both.realistic.{pykeen_name}") for name, pykeen_name in PYKEEN_METRIC_NAMES.items()
    }


def time_training(job: Job) -> None:
    triples = CoreTriplesFactory(torch.from_numpy(job.splits["train"]), job.num_entities, job.num_relations)
    model = PairRE(triples_factory=triples, embedding_dim=job.settings["embedding_dim"], loss="nssa", random_seed=0)
    loop = SLCWATrainingLoop(
        model=model,
        triples_factory=triples,
        optimizer="adam",
        negative_sampler_kwargs={"num_negs_per_pos": job.settings["negatives"]},
        automatic_memory_optimization=False,
    )
    job.save_metrics(
        {"triples_per_second": train_steps(loop, triples, job.settings["batch_size"], job.settings["steps"])}
    )


def time_evaluation(job: Job) -> None:
    """Time evaluation of ComplEx, which PyKEEN scores with a matmul. Its other models are far slower on a CPU."""
    *filter_triples, test = (torch.from_numpy(job.splits[split]) for split in ("train", "valid", "test"))
    triples = CoreTriplesFactory(filter_triples[0], job.num_entities, job.num_relations, create_inverse_triples=True)
    model = ComplEx(
        triples_factory=triples,
        embedding_dim=job.settings["embedding_dim"] // 2,
        loss="crossentropy",
        regularizer=None,
        entity_initializer="xavier_uniform",
        relation_initializer="xavier_uniform",
        random_seed=0,
    )
    loop = LCWATrainingLoop(
        model=model,
        triples_factory=triples,
        optimizer="adam",
        optimizer_kwargs={"lr": 0.02},
        automatic_memory_optimization=False,
    )
    train_steps(loop, triples, job.settings["batch_size"], job.settings["steps"])
    job.save_weights(*get_weights(model))
    seconds_by_batch_size = {
        batch_size: evaluate_model(model, test[:2048], filter_triples, batch_size)["seconds"]
        for batch_size in EVALUATION_BATCH_SIZES
    }
    job.save_metrics(
        evaluate_model(model, test, filter_triples, min(seconds_by_batch_size, key=seconds_by_batch_size.__getitem__))
    )


if __name__ == "__main__":
    requested_job = Job.read(Path(sys.argv[1]))
    {"train": time_training, "evaluate": time_evaluation}[requested_job.settings["task"]](requested_job)
