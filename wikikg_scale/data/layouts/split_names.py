"""Assign files to the train, valid and test splits by their paths."""

import os
import re
from collections import defaultdict

from wikikg_scale.data.columns.names import infer_role
from wikikg_scale.data.files import SourceFile, format_file_list
from wikikg_scale.errors import require
from wikikg_scale.graph.prepared import SPLITS

SPLIT_ALIASES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["valid", "validation", "val", "dev"], "valid"),
    **dict.fromkeys(["test", "testing"], "test"),
}
BACKGROUND_NAME = re.compile(r"(?i)(?<![a-z])(facts?|background)(?![a-z])")
"""Path-based models store most of the training split under such a name, and only its queries in `train`."""
DATA_EXTENSIONS = re.compile(
    r"(?i)(\.(txt|tsv|csv|tab|parquet|arrow|feather|jsonl?|ndjson|nt|nq|ttl|xlsx?|ods|gz|bz2|xz|zst|lz4))+$"
)


def assign_splits(files: list[SourceFile], source_name: str) -> dict[str, list[SourceFile]]:
    """Group `files` by split. All the files of an unsplit graph are assigned to `train`.

    The paths of the split files must differ only in the split name, a part number and the extension. For example,
    `valid_negatives.txt` next to `train.txt` and `valid.txt` is not treated as a split.
    """
    by_pattern: dict[tuple[str, ...], dict[str, list[SourceFile]]] = defaultdict(lambda: defaultdict(list))
    common_depth = len(os.path.commonprefix([file.relative_path.parent.parts for file in files]))  # noqa: RUF071
    for file in files:
        if match := _parse_split_path(file.relative_path.parent.parts[common_depth:], _get_stem(file)):
            by_pattern[match[1]][match[0]].append(file)
    if len(files) == 1 or not by_pattern:
        return {"train": files}

    with_train = {pattern: splits for pattern, splits in by_pattern.items() if "train" in splits}
    require(with_train, f"{source_name} has valid or test files but no train file. It holds {format_file_list(files)}.")
    min_pattern_length = min(map(len, with_train))
    candidates = [splits for pattern, splits in with_train.items() if len(pattern) == min_pattern_length]
    require(
        len(candidates) == 1,
        f"{source_name} holds several training sets: "
        f"{format_file_list([splits['train'][0] for splits in candidates])}. Pass a directory that holds one graph.",
    )
    selected = {split: candidates[0][split] for split in SPLITS if split in candidates[0]}
    for split, parts in selected.items():
        require(
            len({(part.relative_path.parent, _get_stem(part)) for part in parts}) == len(parts),
            f"{source_name} holds its {split} split more than once: {format_file_list(parts)}. Keep only one copy.",
        )
    for splits in by_pattern.values():
        for split, parts in splits.items():
            require(
                split in selected,
                f"{source_name}: {format_file_list(parts)} is not named like {selected['train'][0].relative_path}. "
                f"Rename it if it is the {split} split of that graph. Otherwise move it elsewhere.",
            )
    selected_paths = {part.relative_path for parts in selected.values() for part in parts}
    unused = [file for file in files if file.relative_path not in selected_paths]
    require(
        len(selected) > 1 or min_pattern_length == 1 or not unused,
        f"{source_name}: cannot determine whether {format_file_list(selected['train'])} is the training split, or one "
        f"part of a graph that includes {format_file_list(unused)}. Pass that file alone, or rename it.",
    )
    for file in unused:
        require(
            not BACKGROUND_NAME.search(_get_stem(file)),
            f"{source_name}: {file.relative_path} may hold training triples. If it does, append it to "
            f"{selected['train'][0].relative_path} and delete it. Otherwise move it elsewhere.",
        )
    return selected


def _get_stem(file: SourceFile) -> str:
    return DATA_EXTENSIONS.sub("", file.relative_path.name)


def _parse_split_path(directories: tuple[str, ...], stem: str) -> tuple[str, tuple[str, ...]] | None:
    """Find a split name in `stem`, or else in the innermost of `directories` that has one.

    Returns:
        The split and the path's pattern, which is its tokens with `*` for the split name. None if there is no match.
    """
    # A partition such as `relation=test` holds the value of a column, not the name of a split.
    components = [*(name for name in directories if "=" not in name or not infer_role(name.partition("=")[0])), stem]
    for depth in reversed(range(len(components))):
        tokens = [token.lower() for token in re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+|[^\W\d_]+", components[depth])]
        for index in reversed(range(len(tokens))):
            if tokens[index] in SPLIT_ALIASES:
                suffix = [token for token in tokens[index + 1 :] if not re.fullmatch(r"\d+|part|of", token)]
                parents = ["*" if name.lower() in SPLIT_ALIASES else name for name in components[:depth]]
                return SPLIT_ALIASES[tokens[index]], (*parents, *tokens[:index], "*", *suffix)
    return None
