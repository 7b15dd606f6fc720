import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
LINUX = {"sys_platform": "linux", "platform_machine": "x86_64"}


@pytest.mark.parametrize(("image", "extras"), [("ci", []), ("gpu", ["cuda", "tensorrt", "ray"])])
def test_the_pins_meet_the_requirements(image, extras):
    """If this fails, run docker/pin.sh."""
    pins = dict(line.split("==") for line in (ROOT / "docker" / f"{image}.txt").read_text().split())
    pins.setdefault("onnxruntime-gpu", pins.get("onnxruntime"))
    wanted = PROJECT["dependencies"] + [text for extra in extras for text in PROJECT["optional-dependencies"][extra]]
    for requirement in map(Requirement, wanted):
        if requirement.name != "trtready" and (not requirement.marker or requirement.marker.evaluate(LINUX)):
            assert pins[canonicalize_name(requirement.name)] in requirement.specifier
