"""The manual is true: its commands run, its links lead somewhere, and its generated pages are current."""

import dataclasses
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from trtready.cli import cli as commands
from trtready.report import Report
from trtready.report.findings import OutputError

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ON_THE_EXAMPLE = ["README.md", "docs/getting-started.md", "docs/shapes.md", "docs/python.md"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def commands_in(page):
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    found = (re.search(r"(?:^|&& \S*/)trtready ([^>|&]*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


@pytest.mark.parametrize("name", ON_THE_EXAMPLE)
def test_the_commands_and_programs_run(cli, tmp_path, name):
    (tmp_path / "docs").mkdir()
    for copy in ("model.onnx", "docs/example.onnx"):
        shutil.copy(ROOT / "docs/example.onnx", tmp_path / copy)
    assert commands_in(ROOT / name) or blocks(ROOT / name, "python")
    for arguments in commands_in(ROOT / name):
        assert cli(*arguments).status == 0, arguments
    for program in blocks(ROOT / name, "python"):
        Path("program.py").write_text(program)
        if "edit" in runpy.run_path("program.py"):
            assert cli("check", "model.onnx", "--surgery", "program.py").status == 0


def test_the_commands_that_need_a_gpu_or_a_cluster_parse():
    found = [arguments for page in PAGES for arguments in commands_in(page)]
    assert len(found) > 20
    for name, *rest in found:
        commands.get_command(None, name).make_context(name, rest)


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page.name, target)


def test_the_generated_pages_are_current():
    for path, text in runpy.run_path(str(ROOT / "scripts/write_reference.py"))["pages"]().items():
        assert path.read_text("utf-8") == text, "run scripts/write_reference.py"


def test_the_reports_page_names_every_field():
    page = (ROOT / "docs/report.md").read_text("utf-8")
    assert not [f.name for kind in (Report, OutputError) for f in dataclasses.fields(kind) if f"`{f.name}`" not in page]
