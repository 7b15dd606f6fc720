"""Reports that earlier releases wrote open whole. `stored/` has one for each schema version: never edit those."""

import json
from pathlib import Path

import pytest

from trtready.errors import InputError
from trtready.report import SCHEMA_VERSION
from trtready.report.codec import read_report, to_json

STORED = Path(__file__).with_name("stored")


def holds(new, old):
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("version", range(1, SCHEMA_VERSION + 1))
def test_a_stored_report_loses_nothing(version):
    path = STORED / f"report-{version}.json"
    assert holds(json.loads(to_json(read_report(path))), json.loads(path.read_text()))


def test_a_report_from_a_later_release_asks_for_an_upgrade(tmp_path):
    (tmp_path / "report.json").write_text(json.dumps({"schema_version": SCHEMA_VERSION + 1}))
    with pytest.raises(InputError, match="upgrade"):
        read_report(tmp_path / "report.json")
