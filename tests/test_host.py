"""The API inside a host program: it must work under the program's global state, and must not change that state."""

import json
import os
import subprocess
import sys

import numba
import pytest
import torch

from tests.using import train_briefly

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs glibc and GNU OpenMP's fork behaviour")

API_CALLS_SCRIPT = """
import ctypes, json, os, sys, numba, torch

class MallocInfo(ctypes.Structure):
    _fields_ = [(f"field{i}", ctypes.c_size_t) for i in range(10)]

libc = ctypes.CDLL(None)
libc.mallinfo2.restype = MallocInfo

def uses_mmap_for_large_block():
    before = libc.mallinfo2().field4
    block = bytes(90 << 20)
    return libc.mallinfo2().field4 - before >= len(block)

def get_process_state():
    return {
        "threads": [torch.get_num_threads(), numba.get_num_threads()],
        "cores": sorted(os.sched_getaffinity(0)),
        "malloc": uses_mmap_for_large_block(),
        "random": hash(tuple(torch.get_rng_state().tolist())),
        **os.environ,
    }

numba.set_num_threads(2)
torch.set_num_threads(3)
states = {"before": get_process_state()}
import wikikg_scale
settings = {"runtime.threads": 1, "model.width": 8, "train.steps": 2, "evaluation.protocol": "ogb"}
model = wikikg_scale.train("demo", out="run", **settings)
states["train"] = get_process_state()
model = wikikg_scale.load("run", {"threads": 1})
states["load"] = get_process_state()
stream = model.predict_each([("silver_moonfern", "grows_in")])
next(stream)
states["stream"] = get_process_state()
model.predict("silver_moonfern", "grows_in"), model.nearest("marsh"), model.evaluate(), model.export("out")
model.to_torch(), model.update([("marsh", "grows_in", "desert")], "new", **settings), wikikg_scale.report("run")
states["methods"] = get_process_state()
print(json.dumps(states))
"""

FORKED_POOL_SCRIPT = """
import multiprocessing, sys, torch, wikikg_scale

def predict_top_tail(head):
    return model.predict(head, "grows_in", k=1)["tail"][0].as_py()

def run_in_pool(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(function, arguments).get(timeout=300)

torch.set_num_threads(2)
torch.ones(1 << 20).sum()  # also starts PyTorch's thread pool
model = wikikg_scale.load(sys.argv[1], {"threads": 2})
print(run_in_pool(predict_top_tail, "silver_moonfern"))
print(run_in_pool(model.evaluate)["valid"]["mrr"])
print(predict_top_tail("silver_moonfern"))
try:
    run_in_pool(predict_top_tail, "silver_moonfern")
except wikikg_scale.UserError as error:
    print(error)
"""


def run_program(program, directory, *arguments):
    """Run `program` in a new process, without the environment variables set by this one's libraries. Return stdout."""
    inherited = {name: x for name, x in os.environ.items() if name in ("PATH", "HOME", "WIKIKG_SCALE_CACHE")}
    environment = inherited | {"PYTHONPATH": os.pathsep.join(sys.path), "NUMBA_NUM_THREADS": "2"}
    command_line = [sys.executable, "-c", program, *arguments]
    process = subprocess.run(command_line, cwd=directory, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_api_calls_preserve_threads_affinity_environment_and_allocator(isolated_cache, tmp_path):
    states = json.loads(run_program(API_CALLS_SCRIPT, tmp_path))
    assert states["before"]["threads"] == [3, 2] and states["before"]["malloc"]
    for call in ("train", "load", "stream", "methods"):
        assert states[call] == states["before"], call


def test_forked_pool_works_after_load_and_raises_after_threads_have_started(demo_model, tmp_path):
    pool_prediction, mrr, local_prediction, error_message = run_program(
        FORKED_POOL_SCRIPT, tmp_path, demo_model.path
    ).splitlines()
    assert pool_prediction == local_prediction and float(mrr) == pytest.approx(demo_model.results["valid"]["mrr"])
    assert "forked" in error_message and 'get_context("spawn")' in error_message


def test_callbacks_run_with_requested_thread_count(small_graph, tmp_path):
    thread_counts = []

    def record_thread_counts(*_):
        thread_counts.append((torch.get_num_threads(), numba.get_num_threads()))

    def generate_labels():
        record_thread_counts()
        yield "e1"

    model = train_briefly(small_graph, tmp_path, on_validation=record_thread_counts, **{"runtime.threads": 1})
    model.embed(generate_labels())
    assert thread_counts == [(1, 1), (1, 1)]


@pytest.mark.parametrize("encoder", ["table", "attention"])
def test_training_result_is_independent_of_callers_autograd_mode(small_graph, tmp_path, encoder):
    def train_and_embed(name):
        settings = {"model.encoder": encoder, "model.score": "rescal"}
        return train_briefly(small_graph, tmp_path / name, **settings).embed("e1").tolist()

    expected = train_and_embed("default")
    with torch.no_grad(), torch.autocast("cpu"):
        assert train_and_embed("no_grad") == expected and not torch.is_grad_enabled()
    with torch.inference_mode():
        assert train_and_embed("inference") == expected and torch.is_inference_mode_enabled()
