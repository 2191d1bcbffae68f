"""Run the examples in the documentation, in order, in an empty directory.

Every Python block is run. In a shell block, a `wikikg-scale` line is run if it trains on or prepares the demo graph or
the tutorial's file, or uses a run that an earlier line created.
"""

import re
import shlex
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.using import run_command
from wikikg_scale.losses import LOSSES
from wikikg_scale.scores.catalogue import SCORES

ROOT = Path(__file__).parent.parent
CODE_BLOCK_PATTERN = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def iterate_runnable_commands(block):
    for line in block.replace("\\\n", " ").splitlines():
        tokens = shlex.split(line, comments=True)
        if tokens[2:] and Path(tokens[0]).name == "wikikg-scale":
            if tokens[1] in ("train", "prepare"):
                is_resume = tokens[1] == "train" and not {"--data", "--config"} & set(tokens)
                is_runnable = {"demo", "genes.csv"} & set(tokens) or is_resume
            else:
                is_runnable = Path(tokens[2]).is_dir()
            if is_runnable:
                yield tokens[1:]


PAGE_GROUPS = {  # the pages of a group use the same run, which is trained once
    "readme": ["README.md"],
    "tutorial": ["docs/tutorial.md"],
    "usage": ["docs/usage.md", "docs/updating.md", "docs/python.md"],
    "evaluation": ["docs/evaluation.md"],
}


@pytest.mark.parametrize("group", PAGE_GROUPS)
def test_documentation_examples_run(group, isolated_cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    (tmp_path / "new.tsv").write_text("newcomer\tgrows_in\tmarsh\n")
    namespace, executed = {}, set()
    text = "\n".join((ROOT / page).read_text("utf-8") for page in PAGE_GROUPS[group])
    for language, block in CODE_BLOCK_PATTERN.findall(text):
        if language == "python":
            exec(compile(block, group, "exec"), namespace)
            executed.add("python")
        for arguments in iterate_runnable_commands(block) if language == "sh" else ():
            result = run_command(*arguments)
            assert result.status == 0, f"{shlex.join(arguments)}: {result.err}"
            executed.add(arguments[0])
    assert executed >= {"python", "train"} and executed & {"predict", "evaluate"}


@pytest.mark.parametrize("example", range(3), ids=["formula", "fast-path", "loss"])
def test_custom_score_or_loss_example_trains(isolated_cache, tmp_path, monkeypatch, example):
    monkeypatch.chdir(tmp_path)
    _, block = CODE_BLOCK_PATTERN.findall((ROOT / "docs/extending.md").read_text("utf-8"))[example]
    namespace = {}
    with patch.dict(SCORES), patch.dict(LOSSES):
        exec(block, namespace)
    assert namespace["model"].results["test"]["mrr"] > 0.1
