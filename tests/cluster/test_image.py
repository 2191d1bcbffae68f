"""The container image's pinned requirements."""

from configparser import ConfigParser

from packaging.requirements import Requirement

from tests.faults.runs import REPOSITORY


def test_image_pins_the_dependencies_of_every_command():
    setup = ConfigParser()
    setup.read(REPOSITORY / "setup.cfg")
    lines = (REPOSITORY / "docker/requirements.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    requirements = setup["options"]["install_requires"] + setup["options.extras_require"]["tune"]
    for requirement in map(Requirement, requirements.strip().splitlines()):
        assert requirement.name == "torch" or pins[requirement.name] in requirement.specifier
