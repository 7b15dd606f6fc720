"""Options that cannot all hold are refused before any work, and their near misses are not."""

from pathlib import Path

import numpy as np
import pytest

from tests.support import GRAPH_ONLY, model, write
from trtready.options import SPECS, Options

ADD = model("(float[batch,4] x, float[batch,4] z) => (float[batch,4] y) { y = Add(x, z) }")


@pytest.fixture
def prepare_with(cli):
    np.savez("two.npz", x=np.ones((2, 4)), z=np.ones((2, 4)))
    return lambda flags: cli("prepare", write(ADD), "-o", "out", *GRAPH_ONLY, *flags.split())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--dim batch=4 --shapes x:2x4", "keep one"),
        ("--dim batch=4 --max-shapes z:8x4", "keep one"),
        ("--profile batch=1:2:4 --min-shapes x:2x4", "keep one"),
        ("--dim batch=4 --inputs two.npz", "--inputs"),
        ("--dim batch=4 --dim batch=8", "two ranges"),
        ("--profile batch=4,batch=8", "two ranges"),
        ("--shapes x:2x4 --opt-shapes x:3x4", "two shapes"),
        ("--rtol y:0.1 --rtol y:0.2", "two values"),
        ("--optimization-level 1 --builderOptimizationLevel 2", "choose one"),
        ("--fp16 --precision bf16", "choose one"),
        ("--require-gpu", "--no-build"),
    ],
)
def test_a_contradiction_is_refused(prepare_with, flags, words):
    prepare_with(flags).assert_refused(words)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "flags",
    [
        "--dim batch=2 --dim batch=2 --shapes x:2x4 --inputs two.npz",
        "--dim batch=1:8 --inputs two.npz",
        "--dim batch=4 --profile batch=1 --profile batch=2:8",
        "--shapes x:2x4 --min-shapes x:1x4 --max-shapes x:8x4",
        "--rtol 0.1 --rtol y:0.2",
    ],
)
def test_options_that_agree_are_taken(prepare_with, flags):
    assert prepare_with(flags).status == 0


def test_none_means_the_default():
    assert Options(**dict.fromkeys(SPECS)) == Options()


@pytest.mark.parametrize(
    "keys",
    [
        'dim = "batch=1,8"',
        'profile = "batch"',
        'max_shapes = "x:8by4"',
        'skip_rule = "no_such_rule"',
        "require_gpu = true\nbuild = false",
        'target = "rtx"\nversion_compatible = true',
        'precision = "fp16"\nprecisions = ["bf16"]',
        'gpus = "L4"\ncompute_capability = 8.6',
    ],
)
def test_a_plan_is_refused_before_its_first_build(cli, keys):
    table = f'[[model]]\npath = "{write(ADD)}"\n'
    Path("plan.toml").write_text(f'{table}{table}name = "second"\n{keys}')
    cli("build-all", "plan.toml", "-o", "out").assert_refused("plan.toml")
    assert not Path("out").exists()
