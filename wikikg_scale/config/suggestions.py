"""Suggest the intended name for an unknown option or setting. A suggestion is never accepted as an alias."""

from collections.abc import Collection, Iterable

_TERMS = {
    "data": "dataset data_path data_files edge_paths training graph",
    "out": "output output_dir output_directory out_dir output_path output_file save_path save_dir checkpoint_path "
    "checkpoint_dir checkpoint_directory run_dir resume",
    "seed": "random_seed random_state",
    "init_from": "init_path warm_start",
    "init_vectors": "init_embeddings pretrained_embeddings",
    "model.score": "model model_name model.name model.type interaction score_function scoring_function score_func "
    "operator comparator",
    "model.width": "embedding_dim embedding_size emb_dim embed_dim hidden_dim hidden_size dim dimension dimensions",
    "model.initial": "init_scale init_range",
    "model.inverse": "create_inverse_triples inverse_triples inverse_relations reciprocal",
    "attention.layers": "num_layers",
    "attention.neighbours": "neighbors num_neighbors num_neighbours fanout",
    "attention.feed_forward": "dim_feedforward ffn_dim",
    "sampling.batch": "batch_size global_batch_size",
    "sampling.group": "group_size chunk_size",
    "sampling.negatives": "neg_sample_size num_negs_per_pos num_uniform_negs num_negatives num_negs negative_samples "
    "negative_sample_size",
    "sampling.in_batch": "num_batch_negs in_batch_negatives",
    "sampling.filter_known": "negative_sampler.filtered",
    "sampling.frequency_weights": "subsampling_weight uni_weight",
    "loss.kind": "loss loss_fn loss_function loss_genre loss.name loss.type neg_adversarial_sampling",
    "loss.margin": "gamma",
    "loss.temperature": "adversarial_temperature",
    "loss.penalty": "weight_decay regularizer regulariser regularization regularisation",
    "loss.n3": "regularization_coef",
    "optimiser.rule": "optimiser optimiser.name optimiser.type",
    "optimiser.rate": "lr learning_rate",
    "optimiser.dense_gain": "relation_lr",
    "optimiser.schedule": "lr_scheduler lr_schedule scheduler",
    "optimiser.drops": "milestones",
    "optimiser.beta1": "betas",
    "optimiser.epsilon": "eps",
    "train.steps": "max_step max_steps num_steps iterations",
    "train.epochs": "epochs num_epochs number_epochs max_epochs n_epochs",
    "train.validations": "eval_interval evaluation_frequency valid_steps stopper.frequency",
    "train.patience": "stopper early_stopping",
    "train.log_every": "log_interval log_steps",
    "evaluation.protocol": "evaluator no_eval_filter",
    "evaluation.sample": "eval_percent",
    "evaluation.relations": "evaluation_relation_whitelist restrict_relations_to",
    "evaluation.among_file": "candidate_file candidates_file evaluation_entity_whitelist restrict_entities_to",
    "checkpoint.every_steps": "save_interval save_steps save_checkpoint_steps",
    "checkpoint.every_minutes": "checkpoint_frequency",
    "prepare.cache": "cache_dir cache_directory cache_root",
    "prepare.delimiter": "sep separator",
    "runtime.device": "runtime gpu gpus cuda",
    "runtime.threads": "num_thread num_threads workers",
    "runtime.collectives": "backend",
    "evidence.enabled": "evidence",
    "evidence.reranker": "evidence.name evidence.type evidence.model",
    "evidence.hold_back": "holdout holdout_size",
    "evidence.candidates": "num_candidates evidence.top_k",
    "evidence.hops": "max_hops num_hops",
    "evidence.paths": "max_paths",
    "evidence.networks": "folds num_folds",
    "evidence.epochs": "num_epochs max_epochs",
    # Options of the commands that use a trained run.
    "k": "top_k topk",
    "among": "candidate candidates",
    "among_file": "candidate_file candidates_file",
    "no_evidence": "no_reranker no_rerank",
}
"""For each name, the terms that ML practice, PyKEEN, DGL-KE and PyTorch-BigGraph use. Earlier entries take priority."""

_SECTION_TERMS = {
    "optimizer": "optimiser",
    "reranker": "evidence",
    "reranking": "evidence",
    "rerank": "evidence",
    "eval": "evaluation",
}
_SELF_CONTAINED_SECTIONS = ("attention", "checkpoint", "evaluation", "evidence", "prepare", "runtime")
"""A name in one of these never means another section's setting: `evaluation.batch_size` is not `sampling.batch`."""
_MIN_TYPO_LENGTH = 3
_MIN_TYPO_LENGTH_ACROSS_SECTIONS = 5
"""Shorter words are too often one edit away from an unrelated setting, as `size` is from `evaluation.side`."""


def format_suggestion(unknown_name: str, valid_names: Collection[str], fallback: str) -> str:
    """Return "Did you mean X?", or `fallback` if no valid name is related to `unknown_name`."""
    suggestions = suggest_names(unknown_name, valid_names)
    return f"Did you mean {' or '.join(suggestions)}?" if suggestions else fallback


def suggest_names(unknown_name: str, valid_names: Collection[str]) -> list[str]:
    """Return the `valid_names` that `unknown_name` may stand for. Names are flags or dotted setting keys."""
    spellings = {_normalise(name): name for name in valid_names}
    return [spellings[name] for name in _find_matches(_normalise(unknown_name), list(spellings))]


def _normalise(name: str) -> str:
    """Remove differences in case, dashes, section names, and PyKEEN's `_kwargs` suffix."""
    first, dot, rest = name.lstrip("-").lower().replace("-", "_").partition(".")
    first = first.removesuffix("_kwargs")
    return _SECTION_TERMS.get(first, first) + dot + rest


def _find_matches(name: str, valid_names: list[str]) -> list[str]:
    """Apply rules from the most specific to the least, and return the matches of the first that has any."""
    section, _, leaf = name.rpartition(".")
    siblings = [valid for valid in valid_names if valid.rpartition(".")[0] == section]
    scope = siblings if section in _SELF_CONTAINED_SECTIONS else valid_names
    return (
        [valid for valid in valid_names if valid == name]
        or _match_term(name, valid_names)
        or _match_term(leaf, scope)
        or [valid for valid in scope if _get_leaf(valid) == leaf]
        or _match_typo(leaf, siblings, _MIN_TYPO_LENGTH)
        or _match_typo(leaf, scope, _MIN_TYPO_LENGTH_ACROSS_SECTIONS)
        or _match_misspelt_term(leaf, scope)
    )


def _get_leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _match_term(term: str, names: Collection[str]) -> list[str]:
    return [name for name, terms in _TERMS.items() if name in names and term in terms.split()][:1]


def _match_typo(word: str, names: Iterable[str], min_length: int) -> list[str]:
    return [name for name in names if _is_typo(word, _get_leaf(name), min_length)]


def _match_misspelt_term(word: str, names: Collection[str]) -> list[str]:
    return [
        name
        for name, terms in _TERMS.items()
        if name in names and any(_is_typo(word, term, _MIN_TYPO_LENGTH_ACROSS_SECTIONS) for term in terms.split())
    ][:1]


def _is_typo(word: str, intended: str, min_length: int) -> bool:
    """Whether deleting at most one character from each makes them equal, as after one edit or one transposition."""

    def list_deletions(text: str) -> set[str]:
        return {text[:index] + text[index + 1 :] for index in range(len(text) + 1)}

    return len(word) >= min_length and not list_deletions(word).isdisjoint(list_deletions(intended))
