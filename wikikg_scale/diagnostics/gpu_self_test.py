"""Test the Triton kernels against the PyTorch reference, once for each GPU model, software versions and config."""

import hashlib
import json
import logging
from contextlib import suppress
from pathlib import Path

import torch

from wikikg_scale import kernels
from wikikg_scale.config.schema import ResolvedConfig
from wikikg_scale.config.settings import Settings
from wikikg_scale.diagnostics.self_test_config import derive_self_test_settings
from wikikg_scale.errors import UserError
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.kernels import reference
from wikikg_scale.machine.driver import get_driver_version
from wikikg_scale.machine.runtime import Runtime

log = logging.getLogger("wikikg_scale")

FORMAT_VERSION = 1

_passed_records: set[Path] = set()
"""The tests that have passed in this process, in case the cache is not writable."""


def run_gpu_self_test(config: ResolvedConfig, runtime: Runtime, graph: Graph) -> None:
    """Raise UserError if a GPU's kernels give wrong results for a run of `config` on `graph`.

    Collective: every rank must call it, and tests its own GPU. A pass is recorded in the graph's cache.
    """
    if runtime.world.device.type == "cuda" and runtime.kernels is not reference:
        settings = derive_self_test_settings(config, graph)
        runtime.world.run_and_gather(lambda: _run_unless_cached(settings, runtime, graph.cache_directory))


def _run_unless_cached(settings: Settings, runtime: Runtime, cache_directory: Path) -> None:
    versions = _get_versions(runtime.world.device)
    record = json.dumps(
        {"version": FORMAT_VERSION, **versions, "kernels": _hash_kernel_sources(), **settings}, indent=2
    )
    record_path = cache_directory / "gpu-self-tests" / f"{hashlib.sha256(record.encode()).hexdigest()[:32]}.json"
    with suppress(OSError):
        if record_path in _passed_records or record_path.read_text() == record:
            return
    # Imported lazily, so that inference after a cached pass does not load the training modules.
    from wikikg_scale.diagnostics.reference_comparison import find_mismatch

    log.info("Testing the GPU kernels against the PyTorch reference, once for these versions and settings")
    if mismatch := find_mismatch(settings, runtime):
        raise UserError(
            f"The GPU kernels give wrong results: after a few small training steps, {mismatch}. "
            f"Environment: {', '.join(f'{name} {version}' for name, version in versions.items())}. Install the triton "
            "version that matches this PyTorch, try another GPU or driver, or use the slower PyTorch kernels with "
            "`--runtime.kernels reference`."
        )
    _passed_records.add(record_path)
    with suppress(OSError):  # with a read-only cache, each process runs the test once
        record_path.parent.mkdir(parents=True, exist_ok=True)
        record_path.write_text(record)


def _get_versions(device: torch.device) -> dict[str, str | None]:
    import triton

    return {
        "GPU": torch.cuda.get_device_name(device),
        "driver": get_driver_version(),
        "CUDA": torch.version.cuda,
        "torch": str(torch.__version__),
        "triton": triton.__version__,
    }


def _hash_kernel_sources() -> str:
    sources = sorted(Path(kernels.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
