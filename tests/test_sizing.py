"""`fs.estimate` against the state and the peak memory of real runs, and `fusedstep fit`."""

import gc
import json
import os

import pytest
import torch
from torch import nn

import fusedstep as fs
from fusedstep import spec as specs
from fusedstep.cli import main

FORMATS = [
    "ema=0.9",
    "state_format=bf16",
    "master_weights=compact,state_format=int8",
    "master_weights=stochastic,state_format=int4",
]
LLAMA_7B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}


def odd_model():
    """With tied, frozen, narrow, small and channels-last weights, and rows that are no multiple of a block."""
    table, head, frozen = nn.Embedding(300, 70), nn.Linear(70, 300), nn.Linear(50, 50).requires_grad_(False)
    head.weight = table.weight
    convolution = nn.Conv2d(16, 64, 3).to(memory_format=torch.channels_last)
    return nn.Sequential(table, nn.Linear(70, 130), nn.Linear(8, 600), convolution, nn.BatchNorm1d(9), frozen, head)


def real_state(model, spec):
    optimizer = fs.from_spec(model, spec, backend="torch")
    optimizer.apply_gradients([(torch.ones_like(param), param) for param in model.parameters() if param.requires_grad])
    return sum(tensor.nbytes for entry in optimizer.state.values() for tensor in entry.values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("items", FORMATS)
def test_the_state_of_each_format(items, dtype):
    with torch.device("meta"):
        sizes = fs.estimate(odd_model(), f"adamw,{items}", dtype=dtype)
    model = odd_model().to(dtype)
    assert sizes.state == pytest.approx(real_state(model, f"adamw,{items}"), rel=0.01)
    assert sizes.weights == sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert sizes.gradients == sum(param.nbytes for param in model.parameters() if param.requires_grad)


@pytest.mark.parametrize("name", [cls.__name__ for cls in specs.CLASSES])
def test_the_state_of_each_rule(name):
    model, spec = odd_model().bfloat16(), f"{name},lr=1e-3,state_format=int8"
    assert fs.estimate(model, spec).state == pytest.approx(real_state(model, spec), rel=0.01)


def peak(work):
    """The most bytes that torch has allocated at any one time."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    gc.collect()  # or what an earlier test has left could be freed within this count
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    return torch.tensor([0, *(event.nbytes() for event in events)]).cumsum(0).max().item()


def stack(width=512):
    return nn.Sequential(*(nn.Linear(*sides) for _ in range(8) for sides in ((256, width), (width, 256))))


@pytest.mark.parametrize(
    ("spec", "dtype", "accumulate", "width"),
    [
        ("adamw,clip=1", torch.float32, 1, 512),
        ("adamw,clip=1,master_weights=stochastic,state_format=int8", torch.bfloat16, 1, 1024),
        ("adamw,clip=1,state_format=bf16", torch.bfloat16, 2, 512),
        ("adamw,clip=1,state_format=bf16,sum_format=int8", torch.bfloat16, 2, 512),
        ("adafactor", torch.float32, 1, 512),
        ("muon", torch.float32, 1, 1024),
        ("muon", torch.float32, 1, 256),
        ("muon,normuon=true", torch.float32, 1, 512),
        ("soap,precondition_frequency=1", torch.float32, 1, 256),
    ],
)
def test_the_total_is_the_peak_of_training(spec, dtype, accumulate, width):
    def train():
        model = stack(width).to(dtype)
        stepper = fs.Stepper(fs.from_spec(model, spec), accumulate=accumulate)
        for _ in range(2 * accumulate):
            stepper.optimize(model(torch.ones(1, 256, dtype=dtype)).sum())

    sizes = fs.estimate(stack(width), spec, dtype=dtype, accumulate=accumulate)
    assert sizes.total == pytest.approx(peak(train), rel=0.1)


def test_it_allocates_nothing_and_changes_nothing():
    model = stack()
    assert peak(lambda: fs.estimate(model, "muon,ema=0.9", dtype=torch.bfloat16)) < 10_000
    assert all(param.dtype is torch.float32 and param.grad is None for param in model.parameters())


def test_sharding_and_offloading():
    model = nn.Sequential(*(nn.Linear(64, 10, bias=False, device="meta") for _ in range(3)))
    shard, whole = 3 * 64 * 4, 10 * 64 * 4  # of one layer: 10 rows over 4 ranks give the first rank 3
    sizes = fs.estimate(model, offload=True, ranks=4, accumulate=2)
    assert sizes == fs.Estimate(3 * shard, 3 * (shard + whole), 3 * (2 * shard + 8), 4 * whole, 6 * shard)
    assert sizes.total == 6 * shard + 7 * whole + 24
    assert fs.estimate(model, ranks=4, accumulate=2, shard_sums=True).gradients == 6 * shard
    assert fs.estimate(model, ranks=4, sum_format="bf16").gradients == 3 * (shard + whole // 2)
    assert fs.estimate(model, offload=True, device="cpu").offloaded == 0


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [(nn.LazyLinear(2), {}, "lazy model"), (nn.Linear(2, 2), {"ranks": 0}, "ranks"), (None, {"dtype": "x"}, "dtype")],
)
def test_bad_arguments_are_refused(model, options, cause):
    with pytest.raises(ValueError, match=cause):
        fs.estimate(model, **options)


@pytest.fixture
def fit(tmp_path, capsys):
    pytest.importorskip("transformers")

    def fit(*words, config=LLAMA_7B, status=0):
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        assert main(["fit", str(tmp_path), *words]) == status
        return capsys.readouterr()[status == 1].splitlines()

    return fit


def test_a_folder_a_file_and_a_config_are_the_same_model(fit, tmp_path):
    lines = fit("--memory", "80GB")
    assert "6,738,415,616 parameters in bf16" in lines[0] and "Activations are not counted" in lines[-3]
    assert lines[3].split()[:-1:2] == ["13.48", "13.48", "67.38", "0.0", "0.0", "94.34", "no"]
    config = pytest.importorskip("transformers").AutoConfig.from_pretrained(tmp_path)
    assert fs.estimate(tmp_path) == fs.estimate(str(tmp_path / "config.json")) == fs.estimate(config)


@pytest.mark.parametrize(
    ("words", "ending"),
    [
        ("--memory 80GB", "use: adamw,master_weights=exact,state_format=bf16"),
        ("--memory 42GB", "use: adamw,master_weights=stochastic,state_format=int8"),
        ("--memory 30gib --optimizer lion", "use: lion,master_weights=stochastic,state_format=int8,sum_format=int8"),
        ("--memory 24GB --gpus 8", "use: adamw,master_weights=exact,state_format=fp32"),
        ("--memory 1TB --optimizer state_format=int8 --precision fp32", "in fp32, and use: adamw,state_format=int8"),
        ("--memory 27GB", "use: adamw,state_format=bf16,offload=true"),
        ("--memory 16GB", "use: adamw,state_format=bf16,offload=true,sum_format=bf16,offload_sums=true"),
        ("--memory 16GB --lora 16", "use: adamw,state_format=fp32"),
    ],
)
def test_fit_ends_with_the_keywords_that_fit(fit, words, ending):
    assert fit(*words.split())[-1].endswith(ending)


def test_fit_has_an_exit_status_of_its_own_when_nothing_fits(fit):
    assert fit("--memory", "8GB", status=3)[-1].endswith("Try more --gpus, or --lora.")


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_fit_counts_the_adapters_that_peft_makes(fit, tmp_path, kind):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    lines = fit("--memory", "80GB", "--lora", "8", config={"model_type": kind, "num_hidden_layers": 2})
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
        model = peft.get_peft_model(model.bfloat16(), peft.LoraConfig(r=8, target_modules="all-linear"))
    assert f"and {model.get_nb_trainable_parameters()[0]:,} of LoRA" in lines[0]
    assert lines[3].split()[4] == f"{fs.estimate(model).state / 1e6:.1f}"


@pytest.mark.parametrize(
    ("words", "config", "cause"),
    [
        ("--memory 24GB --lora 0", LLAMA_7B, "invalid --lora"),
        ("--memory 24", LLAMA_7B, "with a unit"),
        ("--memory 24GB --gpus 0", LLAMA_7B, "invalid --gpus"),
        ("--memory 24GB --optimizer muno", LLAMA_7B, "did you mean 'muon'"),
        ("--memory 24GB", "{", "cannot read"),
        ("--memory 24GB", {"model_type": "mine", "auto_map": {}}, "transformers does not know"),
        ("--memory 24GB", LLAMA_7B | {"hidden_size": "wide"}, "not a valid config"),
        ("--memory 24GB", LLAMA_7B | {"vocab_size": -1}, "cannot build"),
        ("--memory 24GB", {"text_config": {"n_layer": 10**9}}, "n_layer is above the limit, 4,096"),
        ("--memory 24GB", LLAMA_7B | {"num_labels": 10**9}, "above the limit"),
    ],
)
def test_fit_refuses_bad_input_in_one_line(fit, words, config, cause):
    assert cause in fit(*words.split(), config=config, status=1)[-1]


def test_fit_refuses_a_huge_file_and_a_missing_one(tmp_path, capsys):
    with (tmp_path / "config.json").open("wb") as file:
        file.truncate(2**31)
    for path, cause in [(tmp_path, "larger than the limit, 16 MiB"), (tmp_path / "none", "no file or folder")]:
        assert main(["fit", str(path), "--memory", "1GB"]) == 1
        assert cause in capsys.readouterr().err
