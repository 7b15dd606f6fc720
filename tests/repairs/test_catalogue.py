"""A rule's family and priority come from the catalogue, never from a file's name or the order of imports."""

import ast
from pathlib import Path

from trtready import target
from trtready.repairs import catalogue
from trtready.repairs.catalogue import FAMILIES, all_rules


def test_every_rule_that_is_written_is_in_the_catalogue():
    written = set()
    for path in Path(catalogue.__file__).parent.rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            calls = [entry for entry in getattr(node, "decorator_list", ()) if isinstance(entry, ast.Call)]
            if any(getattr(call.func, "id", "") in ("rule", "model_rule") for call in calls):
                written.add(node.name)
    assert written == {rule.name for rule in all_rules().values() if rule.on_node or rule.on_model}


def test_the_table_alone_decides_family_and_priority(monkeypatch):
    table = {"second name": FAMILIES["quantisation"], "first name": FAMILIES["bodies"]}
    monkeypatch.setattr(catalogue, "FAMILIES", table)
    rules = all_rules.__wrapped__()
    assert (rules["packed_input"].family, rules["packed_constant"].family) == ("second name", "first name")
    assert list(rules).index("packed_input") < list(rules).index("packed_constant")


def test_a_packed_constant_is_unpacked_before_it_is_taken_for_a_packed_input():
    names = list(all_rules())
    assert names.index("packed_constant") < names.index("packed_input")


def test_every_rule_is_named_by_a_test_that_expects_it(request):
    """The name must be a whole word of a string in the code, and not one that only says that the rule stays out of it."""
    named = set()
    for path in request.config.rootpath.glob("tests/**/test_*.py"):
        if path == Path(__file__):
            continue
        parts = list(ast.walk(ast.parse(path.read_text())))
        calls = [part for part in parts if isinstance(part, ast.Call) and ast.unparse(part.func) == "assert_left_alone"]
        denied = {call.args[0] for call in calls}
        denied |= {part.left for part in parts if isinstance(part, ast.Compare) and isinstance(part.ops[0], ast.NotIn)}
        texts = [str(part.value) for part in parts if isinstance(part, ast.Constant) and part not in denied]
        named |= {word for text in texts for word in text.split()}
    assert sorted(all_rules().keys() - named) == []


def test_every_limit_that_is_written_is_in_a_listed_family():
    written = []
    for path in Path(target.__file__).parent.glob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if any(
                ast.unparse(entry).startswith(("limit(", "classic(")) for entry in getattr(node, "decorator_list", ())
            ):
                written.append(node.name)
    assert sorted(written) == sorted(target.limits())
