"""The GPU self-test launches every Triton kernel variant that a full-size run launches.

Each kernel call goes first to the Triton backend, whose launches are recorded but not executed, and then to the numba
backend, which computes the result.
"""

import inspect
from pathlib import Path

import numpy as np
import pytest
import torch
from triton.runtime.jit import KernelInterface

from tests import building
from tests.building import CPU_RUNTIME, build_test_scorer, build_test_train_step
from wikikg_scale.config.defaults import resolve_defaults
from wikikg_scale.config.parsing import load_settings
from wikikg_scale.diagnostics.reference_comparison import compute_outputs, generate_random_graph
from wikikg_scale.diagnostics.self_test_config import derive_self_test_settings
from wikikg_scale.evaluation.metrics import compute_split_ranks
from wikikg_scale.kernels import cpu, gpu

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"
RECIPES = [
    "wikikg2/best",
    "wikikg2/attention",
    "wikikg2/transerr",
    "wikikg2/transerr-8gpu",
    "wikikg2/transerr-paper",
    "wn18rr/attention-paper",
    "ilpc2022/attention",
    "fb15k-237/complex",
]
SMALL_BATCH = {"model.width": 16, "sampling.batch": 512}
ATTENTION = SMALL_BATCH | {"model.encoder": "attention"}
SWITCHES = ("self_attention", "attention_pooling", "fusion_attention", "edge_attention")
OTHER_SETTINGS = {
    "large-group": SMALL_BATCH | {"sampling.group": 100, "sampling.negatives": 412, "sampling.in_batch": True},
    "many-negatives": SMALL_BATCH | {"model.score": "distmult", "sampling.negatives": 3001, "sampling.typed": 0.5},
    "matrix-product": SMALL_BATCH | {"model.score": "quate", "sampling.shared_by": "batch", "sampling.typed": 0.5},
    "one-vs-all": SMALL_BATCH | {"model.score": "complex", "sampling.shared_by": "batch", "sampling.negatives": 3001},
    "formula-score": SMALL_BATCH | {"model.score": "interht"},
    "unfused-loss": SMALL_BATCH | {"loss.kind": "margin-ranking", "loss.l2": 0.1, "runtime.dtype": "float64"},
    "no-attention": ATTENTION | {f"attention.{switch}": False for switch in SWITCHES} | {"attention.hide": 0.0},
    "large-k": ATTENTION | {"attention.k": 130, "attention.dropout": 0.1, "attention.layers": 0},
}


class RecordingKernels:
    """A kernel backend that runs the Triton backend's launch code, and returns the numba backend's results."""

    def __getattr__(self, name):
        def call_both_backends(*args, **kwargs):
            getattr(gpu, name)(*args, **kwargs)
            return getattr(cpu, name)(*args, **kwargs)

        return call_both_backends


def describe_variant(kernel, args, kwargs):
    """Return what Triton compiles a launch for, except for pointer alignment, which varies from step to step."""
    parameters = inspect.signature(kernel.fn).parameters
    options = getattr(kernel, "kwargs", vars(kernel))  # the interpreter keeps `triton.jit`'s options in `kwargs`
    features = []
    for name, value in sorted((dict(zip(parameters, args, strict=False)) | kwargs).items()):
        if name not in parameters or "constexpr" in str(parameters[name].annotation):
            features.append((name, value))
        elif isinstance(value, torch.Tensor):
            features.append((name, value.dtype))
        elif isinstance(value, int) and name not in (options["do_not_specialize"] or ()):
            features.append((name, "1" if value == 1 else "multiple of 16" if value % 16 == 0 else "other"))
        else:
            features.append((name, type(value).__name__))
    return kernel.fn.__name__, *features


def record_variants(function):
    """Call `function(runtime)`, and return the set of the kernel variants that it launches."""
    variants = set()

    def get_launcher(kernel, grid):
        return lambda *args, **kwargs: variants.add(describe_variant(kernel, args, kwargs))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KernelInterface, "__getitem__", get_launcher)
        function(CPU_RUNTIME._replace(kernels=RecordingKernels()))
    return variants


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    """A graph with enough entities for the ranking kernels' largest tile."""
    return building.build_small_graph(
        tmp_path_factory.mktemp("cache"), num_entities=3001, num_relations=20, num_train_triples=9000
    )


def assert_self_test_covers_run(settings, graph, directory):
    config = resolve_defaults(settings, graph)

    def train_and_evaluate(runtime):
        train_step = build_test_train_step(config, graph, runtime)
        train_step.step(1)
        for protocol in ("filtered", "ogb"):
            compute_split_ranks(build_test_scorer(train_step), graph, protocol, "test", np.arange(30))

    def run_self_test(runtime):
        self_test_settings = derive_self_test_settings(config, graph)
        random_graph = generate_random_graph(self_test_settings, directory)
        compute_outputs(resolve_defaults(self_test_settings, random_graph), random_graph, runtime)

    run_variants = record_variants(train_and_evaluate)
    assert len(run_variants) > 10
    assert run_variants - record_variants(run_self_test) == set()


@pytest.mark.parametrize("recipe", RECIPES)
def test_self_test_covers_kernel_variants_of_recipe(graph, tmp_path, recipe):
    settings = load_settings(CONFIG_DIRECTORY / f"{recipe}.yaml", settings={"train.steps": 1})
    assert_self_test_covers_run(settings, graph, tmp_path)


@pytest.mark.parametrize("case", OTHER_SETTINGS)
def test_self_test_covers_kernel_variants_of_other_settings(graph, tmp_path, case):
    assert_self_test_covers_run(OTHER_SETTINGS[case] | {"train.steps": 1}, graph, tmp_path)
