"""The registry of score functions."""

from wikikg_scale.errors import get_registry_entry
from wikikg_scale.kernels.form import Operator
from wikikg_scale.scores import distances, products
from wikikg_scale.scores.score import Score
from wikikg_scale.scores.transerr import build_transerr

SCORES = {
    "transerr": build_transerr(),
    "transerr-unnormalised": build_transerr(normalised=False),
    "transerr-complex": build_transerr(Operator.COMPLEX),
    "transerr-complex-unnormalised": build_transerr(Operator.COMPLEX, normalised=False),
    "transe": distances.TRANSE,
    "rotate": distances.ROTATE,
    "pairre": distances.PAIRRE,
    "triplere": distances.TRIPLERE,
    "interht": distances.INTERHT,
    "trans": distances.TRANS,
    "distmult": products.DISTMULT,
    "complex": products.COMPLEX,
    "quate": products.QUATE,
    "rescal": products.RESCAL,
}
"""The scores, by their value of `model.score`. A user's program or plugin may add entries."""


def find_score(name: str) -> Score:
    return get_registry_entry("model.score", name, SCORES)
