"""Settings for importing a data source. Imports only the standard library, so that `--help` starts quickly."""

import io
from collections.abc import Container
from dataclasses import dataclass, field

from wikikg_scale.errors import UserError, require

READER_SETTINGS = (
    "encoding", "columns", "time", "delimiter", "header", "skip_lines", "quoted", "trim", "sheet", "truth", "typed_ids",
)  # fmt: skip
"""The fields of `PrepareConfig` that control how a table is parsed."""
LabelList = list[str | int] | str | int | None
"""The type of a setting that accepts one label or a list of labels."""


def normalise_label_list(labels: LabelList) -> list[str] | None:
    """Return `labels` as sorted, unique strings, or None if there are none.

    Sorting makes a run's identity independent of the order in which the labels were given.
    """
    values = [labels] if isinstance(labels, str | int) else labels or []
    return sorted(set(map(str, values))) or None


# The repr of this class is hashed into the cache key of every prepared graph, so its name and the names and order
# of its fields must not change.
@dataclass(frozen=True)
class PrepareConfig:
    """Settings for reading a source of triples and splitting it into a prepared graph.

    Args:
        cache: Directory for downloads and prepared graphs. Defaults to $WIKIKG_SCALE_CACHE, or else the user's
            cache directory.
        seed: Random seed for the split, the synthetic graphs and the sampled evaluation negatives.
        encoding: Encoding of text files that have no byte-order mark, such as cp1252.
        columns: The head, relation and tail columns, by name or by 1-based position: `from,type,to` or
            `1,3,2`. Two columns are the head and tail of an edge list. Inferred from the header by default.
        time: A column of numbers or ISO 8601 dates, by name or position. The newest triples are held out.
        valid_size: Number of validation triples to hold out of an unsplit graph. Defaults to a tenth of the
            triples, at most 5,000.
        test_size: Number of test triples to hold out of an unsplit graph. Same default as valid_size.
        hold_out: Sample the validation and test triples only from this relation. Repeat for several relations.
        train_on_all: Train on all triples, with no validation or test split, for a production model. A small
            holdout is still excluded from embedding training to fit the reranker: see evidence.hold_back.
        names: A file of display names for entities and relations, with two columns: id and name.
        delimiter: The field delimiter: one character, or `tab`. Inferred from the first lines by default.
        header: Whether the first row is a header. By default it is one if it holds known column names.
        skip_lines: Number of lines to skip at the top of each text file.
        quoted: Whether double quotes are CSV quoting (true) or part of the labels (false). By default they are
            quoting if the whole file parses as CSV.
        trim: Whether to strip whitespace around labels. By default it is stripped only if the delimiters are
            followed by a space.
        sheet: The name of the sheet to read from a spreadsheet that has several.
        truth: A boolean column that marks each row as true or false, or `none`. False rows are skipped. By
            default, a column with a name such as `label` that holds only 0 and 1, or true and false.
        typed_ids: Whether ids are local to the entity types in columns such as `head_type`, so that labels
            become `type/id`. By default they are if a numeric id occurs with several types.
        features: A Parquet or Arrow file with a label and a feature vector, such as a text embedding, for some
            or all of the entities. Used by the attention encoder.
    """

    cache: str | None = None
    seed: int = 0
    encoding: str = "utf-8"
    columns: str | list[str] | None = None
    time: str | int | None = None
    valid_size: int | None = None
    test_size: int | None = None
    train_on_all: bool = False
    names: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    skip_lines: int = 0
    quoted: bool | None = None
    trim: bool | None = None
    sheet: str | int | None = None
    truth: str | int | None = None
    typed_ids: bool | None = None
    hold_out: LabelList = None
    features: str | None = field(default=None, repr=False)  # The cache key uses the file's digest, not its path.

    def __post_init__(self) -> None:
        object.__setattr__(self, "hold_out", normalise_label_list(self.hold_out))
        require(0 <= self.seed < 2**63, f"prepare.seed must be from 0 to 2^63 - 1, not {self.seed}.")
        for key in ("valid_size", "test_size", "skip_lines"):
            require((getattr(self, key) or 0) >= 0, f"prepare.{key} cannot be negative, but is {getattr(self, key)}.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise UserError(
                f"prepare.encoding: {self.encoding!r} is not a text encoding. Try utf-8, cp1252 or utf-16."
            ) from None
        require(
            self.columns is None or 1 <= len(set(self.column_list)) == len(self.column_list) <= 3,
            f"prepare.columns must be up to three different columns (head, relation, tail), not {self.columns!r}.",
        )
        character = self.delimiter_character
        require(
            character is None or (len(character) == 1 and character.isascii() and character not in '"\r\n'),
            f"prepare.delimiter must be one ASCII character or `tab`, not {self.delimiter!r}.",
        )
        require(
            not (self.train_on_all and self.has_split_settings),
            "prepare.train_on_all=true creates no validation or test split, so it cannot be combined with "
            "prepare.time, hold_out, valid_size or test_size.",
        )
        require(
            self.time is None or not self.hold_out,
            "prepare.hold_out cannot be combined with prepare.time: training would include triples that are newer "
            "than the held-out ones. Use prepare.time alone, and evaluate those relations with --evaluation.relations.",
        )

    @property
    def column_list(self) -> list[str]:
        """`columns` as a list, which is empty if `columns` is not set."""
        columns = self.columns.split(",") if isinstance(self.columns, str) else self.columns or []
        return [str(column).strip() for column in columns]

    @property
    def auxiliary_columns(self) -> dict[str, str]:
        """The name or position of the `time` and `truth` columns, for those that are set."""
        requested = {"time": self.time, "truth": None if self.truth == "none" else self.truth}
        return {role: str(column) for role, column in requested.items() if column is not None}

    @property
    def column_names(self) -> list[str]:
        """The columns that the settings specify by name rather than by position."""
        return [name for name in [*self.column_list, *self.auxiliary_columns.values()] if not name.isdecimal()]

    @property
    def custom_reader_settings(self) -> dict[str, object]:
        """The `READER_SETTINGS` that differ from their defaults."""
        return {name: x for name in READER_SETTINGS if (x := getattr(self, name)) != getattr(PrepareConfig, name)}

    def require_settings_apply(self, applicable: Container[str], source: object) -> None:
        """Raise a UserError if a non-default reader setting is not among those `applicable` to `source`."""
        unused = [f"prepare.{name}" for name in self.custom_reader_settings if name not in applicable]
        require(not unused, f"{' and '.join(unused)} would have no effect on {source}. Remove the setting.")

    @property
    def delimiter_character(self) -> str | None:
        """`delimiter`, with `tab` and `\\t` resolved to the tab character."""
        return "\t" if self.delimiter in ("tab", "\\t") else self.delimiter

    @property
    def has_split_settings(self) -> bool:
        """Whether any setting is given that applies only to an unsplit graph."""
        return any(value is not None for value in (self.time, self.valid_size, self.test_size, self.hold_out))
