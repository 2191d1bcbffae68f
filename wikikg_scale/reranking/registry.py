"""The rerankers that the setting `evidence.reranker` can select."""

from wikikg_scale.errors import get_registry_entry
from wikikg_scale.reranking.interface import Reranker
from wikikg_scale.reranking.mlp_reranker import IdentityReranker, MlpReranker

IDENTITY = "identity"
RERANKERS: dict[str, type[Reranker]] = {"mlp": MlpReranker, IDENTITY: IdentityReranker}
"""The names are stored in run directories."""


def find_reranker(name: str) -> type[Reranker]:
    """Return the class registered as `name`, ignoring case."""
    return get_registry_entry("evidence.reranker", name, RERANKERS)
