"""`wikikg-scale evidence`."""

from pathlib import Path

from wikikg_scale.cli.options import CommandParser, build_runtime_config
from wikikg_scale.cli.train import run_and_print_summary
from wikikg_scale.distributed.stop import StopRequest
from wikikg_scale.machine.config import RuntimeConfig
from wikikg_scale.reranking.config import RerankerConfig


def main(arguments: list[str]) -> int:
    parser = CommandParser("evidence")
    parser.add_argument("run", metavar="RUN", help="A finished run. Unset settings come from this run.")
    parser.add_class_arguments(RerankerConfig, "evidence", skip={"enabled", "hold_back"}, instantiate=False)
    parser.add_argument("--prepare.cache", metavar="DIR", help="Cache of the graph's index. Defaults to the run's.")
    parser.add_class_arguments(RuntimeConfig, "runtime", skip={"dtype", "cuda_graph"}, instantiate=False)
    flags = parser.parse_args(arguments, defaults=False)
    options = parser.get_defaults().update(flags)
    explicit_settings = dict(flags.items())
    RerankerConfig(**options.evidence.as_dict())  # rejects invalid values before any work starts

    def fit_reranker(stop: StopRequest) -> Path:
        from wikikg_scale.machine.runtime import open_distributed_runtime
        from wikikg_scale.orchestration.finalization import refit_reranker

        with open_distributed_runtime(build_runtime_config(options)) as runtime:
            return refit_reranker(options.run, explicit_settings, runtime, stop).path

    return run_and_print_summary(fit_reranker)
