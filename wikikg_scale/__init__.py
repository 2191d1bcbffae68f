"""Knowledge-graph embeddings at the scale of ogbl-wikikg2.

model = wikikg_scale.train("triples.tsv", out="runs/mine")
model.predict(head="Zürich", relation="located_in")

The public names are imported lazily, so that the command line starts without loading PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wikikg_scale.errors import UserError
from wikikg_scale.machine.process import set_temporary_environment
from wikikg_scale.storage.home import configure_numba_cache, ensure_user_name

if TYPE_CHECKING:
    from wikikg_scale.api import train, tune
    from wikikg_scale.config.schema import Config
    from wikikg_scale.losses import LOSSES
    from wikikg_scale.queries.options import Choice
    from wikikg_scale.reporting.report import report
    from wikikg_scale.scores.catalogue import SCORES
    from wikikg_scale.scores.score import Part, Score
    from wikikg_scale.trained_model import TrainedModel, load

__all__ = [
    "LOSSES",
    "SCORES",
    "Choice",
    "Config",
    "Part",
    "Score",
    "TrainedModel",
    "UserError",
    "load",
    "report",
    "train",
    "tune",
]

_MODULE_BY_NAME = {
    "Choice": "queries.options",
    "Config": "config.schema",
    "LOSSES": "losses",
    "Part": "scores.score",
    "SCORES": "scores.catalogue",
    "Score": "scores.score",
    "TrainedModel": "trained_model",
    "load": "trained_model",
    "report": "reporting.report",
    "train": "api",
    "tune": "api",
}

ensure_user_name()
configure_numba_cache()


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # a module-level __getattr__ would make type checkers accept any name

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with set_temporary_environment():
            return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
