"""`wikikg-scale summarise`."""

import json

from wikikg_scale.cli.console import align_columns
from wikikg_scale.cli.options import CommandParser


def main(arguments: list[str]) -> None:
    parser = CommandParser("summarise")
    parser.add_argument("runs", metavar="RUN", nargs="+", help="Finished runs that differ only in the seed.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    options = parser.parse_args(arguments)
    from wikikg_scale.reporting.summary import summarise_runs

    summary = summarise_runs(options.runs)
    if options.json:
        print(json.dumps(summary.to_json(), indent=2))
        return
    rows = [
        ["graph", summary.graph_name],
        ["seeds", ", ".join(map(str, summary.seeds))],
        ["test MRR", str(summary.test_mrr)],
        ["validation MRR", str(summary.valid_mrr)],
        ["parameters", f"{summary.parameter_count:,}"],
    ]
    caveats = summary.caveats
    if reranked := summary.reranked:
        rows.append(["reranked: test MRR", str(reranked.test_mrr)])
        rows.append(["  validation MRR", str(reranked.valid_mrr)])
        rows.append(["  parameters", f"{reranked.parameter_count:,}"])
        caveats = caveats + reranked.caveats
    print(align_columns(rows, [False, False]), *caveats, sep="\n")
