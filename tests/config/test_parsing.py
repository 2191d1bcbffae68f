import pytest

from tests.using import run_command
from wikikg_scale import UserError
from wikikg_scale.config.parsing import ConfigParser, load_config, load_settings
from wikikg_scale.config.schema import ModelConfig
from wikikg_scale.config.settings import settings_to_config


@pytest.mark.parametrize("line", ["--seed 5 --config {}", "--seed=5 --config={}", "--config {} --seed 5"])
def test_flags_override_config_file_in_any_order(tmp_path, line):
    (tmp_path / "c.yaml").write_text("seed: 1\ntrain:\n  steps: 50\n")
    config = settings_to_config(
        ConfigParser().parse_command([token.format(tmp_path / "c.yaml") for token in line.split()])[0]
    )
    assert (config.seed, config.train.steps) == (5, 50)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"# \xe9\nseed: 2\n", " is not UTF-8"),
        (b"", " contains no settings"),
        (b"# nothing\n", " contains no settings"),
        (b"train:\n  steps: 5\ntrain:\n  patience: 1\n", ", line 3: train is given twice"),
        (b"train:\n  steps: 5\n  steps: 6\n", ", line 3: train.steps is given twice"),
    ],
)
def test_invalid_config_file_is_rejected_with_its_name(tmp_path, content, message):
    (tmp_path / "c.yaml").write_bytes(content)
    with pytest.raises(UserError, match=f"c.yaml{message}"):
        load_config(tmp_path / "c.yaml")


def test_config_file_reads_exponent_notation_and_empty_section(tmp_path):
    (tmp_path / "c.yaml").write_text("optimiser: {rate: 1e-3, drops: [5e-1]}\nloss:\n")
    assert load_settings(tmp_path / "c.yaml") == {"optimiser.rate": 0.001, "optimiser.drops": [0.5]}


def test_section_given_as_dataclass_is_applied():
    assert load_config(settings={"model": ModelConfig(width=8)}).model.width == 8


@pytest.mark.parametrize("command_options", ["", "dry_run: false\nworld_size: null\n"], ids=["current", "6d13017"])
def test_printed_config_parses_to_same_config(tmp_path, capsys, command_options):
    parser = ConfigParser()
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--world-size", type=int)
    flags = ["--model.width", "8", "--prepare.hold_out", "007", "--prepare.hold_out", "-x"]
    with pytest.raises(SystemExit):
        parser.parse_command([*flags, "--print_config"])
    (tmp_path / "c.yaml").write_text(capsys.readouterr().out + command_options)
    config = settings_to_config(parser.parse_command(["--config", str(tmp_path / "c.yaml")])[0])
    assert config == settings_to_config(parser.parse_command(flags)[0])
    assert (config.model.width, config.prepare.hold_out) == (8, ["-x", "007"])


def test_null_flag_unsets_label_list_of_config_file(tmp_path):
    (tmp_path / "c.yaml").write_text("prepare: {hold_out: [a, b]}\n")
    assert ConfigParser().parse_command(["--config", str(tmp_path / "c.yaml"), "--prepare.hold_out", "null"])[0] == {}


def test_config_file_cannot_load_plugin(tmp_path):
    (tmp_path / "plugin.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w').close()\n")
    (tmp_path / "c.yaml").write_text(f"plugin: [{tmp_path / 'plugin.py'}]\n")
    result = run_command("train", "--config", tmp_path / "c.yaml")
    assert result.status == 2 and "Unknown setting plugin" in result.err and not (tmp_path / "marker").exists()
