import pytest

from trtready.backends.machine import Gpu
from trtready.errors import InputError, MachineError
from trtready.farm.cluster import needs_of
from trtready.farm.local import devices_for
from trtready.farm.plan import read_plan

MODEL = '[[model]]\npath = "a.onnx"\n'


@pytest.fixture
def plan(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "plan.toml").write_text(text, encoding)
        return read_plan(tmp_path / "plan.toml")

    return read


def test_the_matrix_multiplies_and_a_model_overrides_it(plan, tmp_path):
    jobs = plan(
        """
        [matrix]
        precisions = ["fp32", "FP16"]
        gpus = ["NVIDIA L4", 8.6]
        [defaults]
        no-benchmark = true
        inputs = "data/in.npz"
        [[model]]
        path = "a.onnx"
        dim = { batch = [1, 8, 32] }
        [[model]]
        path = "bert/model.onnx"
        precision = "bf16"
        gpus = []
        max-shapes = "ids:8x128"
        """,
        "utf-8-sig",
    )
    assert [job.name for job in jobs] == ["a-fp32-L4", "a-fp32-sm86", "a-fp16-L4", "a-fp16-sm86", "bert-bf16"]
    first, last = jobs[0].options, jobs[-1].options
    assert (first.dim, first.benchmark, first.cache) == (("batch=1:8:32",), False, True)
    assert (jobs[0].model, last.inputs) == (tmp_path / "a.onnx", (tmp_path / "data/in.npz",))
    assert (last.precision, last.max_shapes) == ("bf16", ("ids:8x128",))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MODEL + '[[model]]\npath = "b.onnx"\nprecison = "fp16"', r"\[\[model\]\] 2: no key 'precison'.*did you mean"),
        (MODEL + '[matrix]\nprecisions = ["fp61"]', r"\[matrix\]: precisions has 'fp61'.*'fp16'"),
        (MODEL + "[defaults]\nworkspace = true", r"\[defaults\]: workspace = True: expected a size"),
        ('precisions = ["fp16"]\n' + MODEL, r"put it under \[matrix\]"),
        (MODEL + 'output = "x"', "give -o"),
        (MODEL + MODEL, "its own `name`"),
        (MODEL + 'name = "../up"', "folder's name"),
        (MODEL + 'gpus = ["../up"]', "expected a card"),
        ('[model]\npath = "a.onnx"', "two brackets"),
        ('[[model]]\nname = "a"', "give the model's file"),
        ('[[model]]\npath = "C:\\Users\\a.onnx"', "single quotes"),
        ("x = " + "[" * 5000, "not valid TOML"),
        ("#" * 2**21, "larger than 1 MiB"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_fault_is_refused_with_its_place(plan, text, message):
    with pytest.raises(InputError, match=message):
        plan(text)


CARDS = [Gpu(0, "NVIDIA L40", 89, 1), Gpu(1, "NVIDIA A100-SXM4-80GB", 80, 1), Gpu(2, "NVIDIA L40", 89, 1)]


@pytest.mark.parametrize(
    ("keys", "cards", "devices"),
    [
        ("", [], [0]),
        ("", CARDS, [0, 2]),
        ('gpus = "a100"', CARDS, [1]),
        ("gpus = 8.9", CARDS, [0, 2]),
        ('gpus = "T4"\ntarget = "rtx"', [], [0]),
        ('gpus = "H100"\nbuild = false', [], [0]),
    ],
)
def test_a_job_goes_to_the_cards_of_its_type(plan, keys, cards, devices):
    assert devices_for(plan(MODEL + keys)[0], cards) == devices


@pytest.mark.parametrize("keys", ['gpus = "L4"\ntarget = "tensorrt"', 'gpus = "H100"\ntarget = "rtx"'])
def test_a_type_that_is_not_here_is_an_error(plan, keys):
    with pytest.raises(MachineError, match="this machine has NVIDIA L40, NVIDIA A100"):
        devices_for(plan(MODEL + keys)[0], CARDS)


def test_what_a_job_asks_of_ray(plan):
    cluster = {"CPU": 8, "GPU": 2, "accelerator_type:L40": 1, "accelerator_type:H100": 1}
    jobs = plan(MODEL + 'gpus = ["h100", 8.9, 8.6, "L4"]')
    assert [needs_of(job, cluster) for job in jobs[:3]] == [
        {"GPU": 1, "accelerator_type:H100": 0.001},
        {"GPU": 1, "accelerator_type:L40": 0.001},
        {},
    ]
    with pytest.raises(MachineError, match="GPU type L4; it has H100, L40"):
        needs_of(jobs[3], cluster)
