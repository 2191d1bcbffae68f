"""`wikikg-scale evaluate`."""

import json
from typing import get_args

from wikikg_scale.cli.console import format_metrics_table, is_rank_zero
from wikikg_scale.cli.options import (
    add_input_file_argument,
    build_runtime_config,
    create_run_parser,
    open_model,
    read_candidate_options,
)
from wikikg_scale.config.parsing import Parser
from wikikg_scale.errors import UsageError
from wikikg_scale.evaluation.config import EvaluationProtocol, Sides


def _create_parser() -> Parser:
    parser = create_run_parser("evaluate", is_distributed=True)
    parser.true_triple_options += ("triples",)
    parser.add_argument(
        "--protocol", choices=get_args(EvaluationProtocol), help="Evaluation protocol. Defaults to the run's."
    )
    parser.add_argument("--json", action="store_true", help="Print JSON with the keys of results.json.")
    parser.add_argument("--no-evidence", action="store_true", help="Skip the reranker, which is faster.")
    task = parser.add_argument_group("Evaluation task, which replaces the run's")
    add_input_file_argument(
        task, "--triples", "Rank these triples instead of the held-out splits. Training triples are excluded."
    )
    task.add_argument(
        "--skip-unknown", action="store_true", help="Skip and report rows of --triples that have unknown labels."
    )
    parser.add_label_argument("--relation", "Evaluate only this relation. Repeat it for several relations.", task)
    task.add_argument("--side", choices=get_args(Sides), help="The side of each triple to predict.")
    parser.add_label_argument("--among", "A candidate entity. Repeat it to give a list.", task)
    add_input_file_argument(task, "--among-file", "File of candidate entities, one label per line.")
    task.add_argument(
        "--among-answers",
        action="store_true",
        help="Rank only among the entities that occur on that side of the relation in the training split.",
    )
    return parser


def main(arguments: list[str]) -> None:
    options = _create_parser().parse_args(arguments)
    if options.skip_unknown and options.triples is None:
        raise UsageError("--skip-unknown has no effect without --triples. Remove it.")
    from wikikg_scale.machine.runtime import open_distributed_runtime

    with open_distributed_runtime(build_runtime_config(options)) as runtime:
        model = open_model(options, runtime)
        results = model.evaluate(
            options.protocol,
            triples=options.triples,
            relation=options.relation,
            side=options.side,
            among=read_candidate_options(model, options),
            among_answers=options.among_answers,
            evidence=not options.no_evidence,
            skip_unknown=options.skip_unknown,
            prepare=None if options.triples is None else options.reader_settings,
        )
    if is_rank_zero():
        print(json.dumps(results, indent=2) if options.json else format_metrics_table(results))
