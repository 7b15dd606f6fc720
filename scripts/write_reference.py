"""Write docs/options.md and docs/rules.md from the code. A test fails when they are out of date."""

import itertools
from pathlib import Path

import trtready
from trtready.options import SPECS, Options, flag
from trtready.render.terminal import KINDS

DOCS = Path(__file__).parent.parent / "docs"
NOTICE = "<!-- Written by scripts/write_reference.py. -->"

OPTIONS = """# Options

These are the options of `trtready prepare`. The key is the name in [Python](python.md) and in a
[plan file](build-servers.md), where a `--no-...` flag is its key set to false.
`trtready check` takes those that change the graph.

| Flag | Key | Meaning |
|---|---|---|
{rows}

`--fp16` and `--bf16` are short for `--precision`.

## Output

| Flag | Meaning |
|---|---|
| `--json` | The report goes to standard output, and everything else to standard error |
| `-q` | Only the verdict |
| `-v` | Also TensorRT's own log, which is kept as `tensorrt.log` either way |

Anything that takes over a second shows progress: a bar on a terminal, and plain lines elsewhere.
`NO_COLOR=1` turns colour off. For completion in bash, add `eval "$(_TRTREADY_COMPLETE=bash_source trtready)"` to your
profile; `zsh_source` and `fish_source` work likewise.
"""

RULES = """# Repairs

`trtready rules NAME` prints one of these. `--skip-rule NAME` switches off any but those under Files.

| Kind | Meaning |
|---|---|
| exact | The same values |
| equal up to rounding | The same formula, in other floating-point steps |
| narrows a type | May change results, so the model is blocked unless a [check](checks.md) has shown something |
| interprets an invalid file | Gives a meaning where ONNX gives none. The reference gets it too, so read its page |
"""


def options_page() -> str:
    rows = []
    for name, spec in SPECS.items():
        spelled = flag(f"no_{name}" if getattr(Options(), name) is True else name)
        value = (spec.metavar or "|".join(spec.allowed)).replace("|", "\\|")
        others = f" Also {', '.join(f'`{alias}`' for alias in spec.aliases)}." if spec.aliases else ""
        meaning = spec.help.replace("<", "&lt;") + " Repeatable." * spec.many + others
        rows.append(f"| `{f'{spelled} {value}'.strip()}` | `{name}` | {meaning} |")
    return OPTIONS.format(rows="\n".join(rows))


def rules_page() -> str:
    parts = [RULES]
    for family, rules in itertools.groupby(trtready.rules(), lambda rule: rule.family):
        parts.append(f"## {family.replace('_', ' ').capitalize()}\n")
        parts += [f"### `{rule.name}`\n\n*{KINDS[rule.kind].capitalize()}.* {rule.doc}\n" for rule in rules]
    return "\n".join(parts)


def pages() -> dict[Path, str]:
    return {DOCS / "options.md": f"{NOTICE}\n{options_page()}", DOCS / "rules.md": f"{NOTICE}\n{rules_page()}"}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
