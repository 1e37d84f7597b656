import math
import pickle

import pytest
import torch

import fusedstep as fs


def build(spec, **keywords):
    return fs.from_spec([torch.ones(3, 2, requires_grad=True)], spec, **keywords)


def rates(optimizer, steps):
    [weight] = optimizer.param_groups[0]["params"]
    return [optimizer.apply_gradients([(torch.ones_like(weight), weight)]).lr[0] for _ in range(steps)]


OPTIMIZERS = [name for name in fs.__all__ if hasattr(getattr(fs, name), "add_param_group") and name != "Optimizer"]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_answers_to_its_name(name):
    optimizer = build(f"{name},lr=0.5")
    assert type(optimizer) is getattr(fs, "AdamW" if name == "Adam" else name)
    assert optimizer.defaults["lr"] == 0.5


@pytest.mark.parametrize("name", ["adam", "adam_inverse_sqrt", "adam_cosine"])
def test_adam_is_xlms(name):
    optimizer = build(name)
    assert type(optimizer) is fs.AdamW
    assert (optimizer.defaults["eps_hat"], optimizer.defaults["weight_decay"]) == (True, 0)
    assert build(f"{name},weight_decay=0.1").defaults["weight_decay"] == 0.1


def test_a_model_gives_its_names_and_muon_its_routing():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False), torch.nn.Linear(8, 8, bias=False))
    assert fs.from_spec(model, "sgd").param_groups[0]["param_names"] == ["0.weight", "1.weight"]
    assert fs.from_spec(model, "muon,lr=0.01").routing == {"0.weight": "muon", "1.weight": "adamw"}


def test_adamw_keeps_torchs_defaults():
    assert build("adamw").defaults == fs.AdamW([torch.ones(1)]).defaults


def test_options_of_the_newer_rules():
    assert build("ademamix,beta3=0.99").defaults["betas"] == (0.9, 0.999, 0.99)
    defaults = build("muon,ns_coefficients=polar_express,beta2=0.9,ns_dtype=float32").defaults
    assert (defaults["ns_coefficients"], defaults["beta2"]) == ("polar_express", 0.9)


def test_spaces_case_exponents_and_words():
    defaults = build("  SGD , LR = 1E-4, momentum=.9 ,Nesterov=TRUE,maximize=false, foreach=None,").defaults
    assert [defaults[key] for key in ("lr", "momentum", "nesterov", "maximize", "foreach")] == [
        1e-4, 0.9, True, False, None,
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("name", "default"),
    [("adam", (0.9, 0.999)), ("adamax", (0.9, 0.999)), ("lion", (0.9, 0.99)), ("novograd", (0.95, 0.98))],
)
def test_each_beta_is_set_alone(name, default):
    assert build(f"{name},beta1=0.5").defaults["betas"] == (0.5, default[1])
    assert build(name, beta2=0.5).defaults["betas"] == (default[0], 0.5)


def test_fusedsteps_keywords_work_in_the_spec_and_beside_it():
    optimizer = build("adamw,state_format=INT8,clip=1.0,backend=torch,max_skips=1e3", stats=True)
    rates(optimizer, 1)
    assert optimizer.defaults["state_format"] == "int8"
    assert optimizer.report.clip_factor == pytest.approx(6**-0.5, rel=1e-5)
    assert (optimizer.report.backends, list(optimizer.report.tensors)) == (("torch",), ["group0.0"])


def test_bert_adam_takes_the_name_of_a_schedule():
    optimizer = build("bertadam,lr=1,warmup=0.5,t_total=4,schedule=warmup_constant", backend="torch")
    assert rates(optimizer, 4) == [0, 0.5, 1, 1]


def test_the_inverse_square_root():
    optimizer = build("adam_inverse_sqrt,lr=0.1,warmup_updates=4,warmup_init_lr=0.02,exp_factor=0.7")
    expected = [0.02 + u * 0.08 / 4 if u < 4 else 0.1 * (4 / u) ** 0.7 for u in range(12)]
    assert rates(optimizer, 6) + rates(pickle.loads(pickle.dumps(optimizer)), 6) == pytest.approx(expected)


def test_the_cosine_cycles():
    expected = [1e-7 + u * (0.1 - 1e-7) / 2 for u in range(2)]
    for i, length in enumerate([3, 6, 12]):
        expected += [0.75**i * (0.01 + 0.045 * (1 + math.cos(math.pi * u / length))) for u in range(length)]
    optimizer = build("adam_cosine,lr=0.1,warmup_updates=2,init_period=3,period_mult=2,min_lr=0.01")
    assert rates(optimizer, len(expected)) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["adam_inverse_sqrt", "adam_cosine"])
def test_the_default_warm_up(name):
    assert rates(build(name), 2) == pytest.approx([1e-7, 1e-7 + (1e-3 - 1e-7) / 4000])


@pytest.mark.parametrize(
    ("spec", "keywords", "message"),
    [
        ("adma", {}, "unknown optimizer 'adma'; did you mean 'adam'"),
        ("bert_adam", {}, "did you mean 'bertadam'"),
        ("", {}, "unknown optimizer ''"),
        ("adam,weight_deacy=1", {}, "'weight_deacy'; did you mean 'weight_decay'"),
        ("adam_cosine,warmup=1", {}, "did you mean 'warmup_updates'"),
        ("adam", {"clpi": 1}, "did you mean 'clip'"),
        ("sgd,beta1=0.9", {}, "unknown sgd option 'beta1'"),
        ("adam,lr", {}, "'lr' .*key=value"),
        ("adam,lr=", {}, "key=value"),
        ("adam,lr=1,lr=2", {}, "lr is given twice"),
        ("adam,lr=1", {"lr": 2}, "lr is given twice"),
        ("adam,betas=(0.9,0.98)", {}, "write beta1"),
        ("adam,beta1=0.9", {"betas": (0.9, 0.9)}, "either betas"),
        ("adam,beta2=1.5", {}, "beta2: 1.5"),
        ("adam,lr=nan", {}, "lr: nan"),
        ("adam,lr=1/0", {}, "'1/0' is not a number"),
        ("adam,lr=print(1)", {}, "is not a number"),
        ("adam,amsgrad=maybe", {}, "amsgrad: 'maybe'"),
        ("adam_cosine,lr=0", {}, "lr: 0"),
        ("adam_cosine,min_lr=1", {}, "min_lr: 1"),
        ("adam_inverse_sqrt,warmup_updates=0", {}, "warmup_updates: 0"),
        ("adam_cosine", {"schedule": abs}, "schedule of its own"),
        ("bertadam", {}, "no default for lr"),
        ("rprop,etas=0.5", {}, "as a keyword"),
        ("rprop,etas=0.5", {}, "write eta1=...,eta2=..."),
        ("adamw,schedule=cosine", {}, "invalid schedule: 'cosine' .*'warmup_cosine'"),
        ("adamw,schedule.warmup=5", {}, "invalid schedule: None"),
        ("adamw,schedule=warmup_cosine,schedule.warmup=5", {}, "add 'schedule.total=...'"),
        ("adamw,schedule=warmup_constant,schedule.total=5", {}, "Valid are: schedule.warmup$"),
        ("adamw,schedule=warmup_constant,schedule.warmup=x", {}, "warmup: 'x'"),
        ("adam_cosine,schedule=warmup_constant,schedule.warmup=1", {}, "schedule of its own"),
        ("adamw,spike_guard=6", {}, "write true, or spike_guard.sigmas"),
        ("adamw,spike_guard=false,spike_guard.window=9", {}, "must be true or left out"),
        ("adamw,spike_guard.sigma=3", {}, "did you mean 'spike_guard.sigmas'"),
        ("muon,adamw.lr=1", {}, "needs the model itself"),
        ("lion,adamw.lr=1", {}, "unknown lion option 'adamw.lr'"),
        ("asgd,lambd=big", {}, "lambd: 'big'"),
        ("asgd,maximize=no", {}, "maximize: 'no'"),
    ],
)
def test_a_mistake_is_named(spec, keywords, message):
    with pytest.raises(ValueError, match=message):
        build(spec, **keywords)


def test_the_numbers_of_other_pairs():
    assert build("adafactor,eps2=1").defaults["eps"] == (None, 1)
    defaults = build("rprop,eta1=0.25,step_size2=8").defaults
    assert (defaults["etas"], defaults["step_sizes"]) == ((0.25, 1.2), (1e-6, 8))


def test_a_schedule():
    optimizer = build("sgd,lr=1,schedule=Warmup_Linear,schedule.warmup=2,schedule.total=6,schedule.floor=0.5")
    assert rates(optimizer, 7) == list(map(fs.schedules.WarmupLinear(2, 6, 0.5), range(1, 8)))


@pytest.mark.parametrize(
    ("items", "reason"),
    [
        ("spike_guard=true", "spike"),
        ("spike_guard.warmup=5", "spike"),
        ("spike_guard=true,spike_guard.sigmas=500", None),
        ("spike_guard=false,norm_group=none", None),
    ],
)
@pytest.mark.filterwarnings("ignore:fusedstep skipped")
def test_the_spike_guard(items, reason):
    optimizer = build(f"sgd,{items}")
    rates(optimizer, 20)
    [weight] = optimizer.param_groups[0]["params"]
    assert optimizer.apply_gradients([(torch.full_like(weight, 1e3), weight)]).reason == reason


def layers():
    return torch.nn.ModuleDict({name: torch.nn.Linear(16, 16, bias=False) for name in ("in_A", "in_a", "mid", "head")})


def test_muons_adamw_groups_and_overrides():
    model = layers()
    spec = "muon,lr=0.5,adamw.lr=0.25,ADAMW.beta2=0.75, Overrides[*_A.*] = AdamW, overrides[m[i]d.weight].LR=2"
    groups = fs.from_spec(model, spec, adamw={"eps": 0.125}).param_groups
    found = {name: (group["use_muon"], group["lr"]) for group in groups for name in group["param_names"]}
    assert [found[f"{name}.weight"] for name in model] == [(False, 0.25), (True, 0.5), (True, 2), (False, 0.25)]
    assert {(group["betas"], group["eps"]) for group in groups if not group["use_muon"]} == {((0.9, 0.75), 0.125)}


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ("adamw.rate=1", "unknown muon option 'adamw.rate'"),
        ("adamw=1", "did you mean 'adamw.lr'"),
        ("adamw.beta1=2", "adamw.beta1: 2"),
        ("overrides[mid.*]=sgd", "must be one of 'muon', 'adamw'"),
        ("overrides[mid.*].lrr=1", "did you mean 'lr'"),
        ("overrides[none]=muon", "matches no parameter"),
    ],
)
def test_a_mistake_in_the_routing_is_named(item, message):
    with pytest.raises(ValueError, match=message):
        fs.from_spec(layers(), f"muon,{item}")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_error_offers_only_keys_that_a_string_can_set(name):
    with pytest.raises(ValueError, match="Valid are: ") as error:
        fs.from_spec(layers(), f"{name},no_such_key=1")
    offered = set(str(error.value).partition("Valid are: ")[2].split(", "))
    defaults = fs.from_spec(layers(), f"{name},lr=1").defaults
    pairs = {key for key, value in defaults.items() if isinstance(value, tuple)} - {"ns_coefficients"}
    assert offered.isdisjoint({*pairs, "betas", "adamw", "overrides", "ema_buffers", "norm_group"})
    assert {"lr", "state_format", "spike_guard.sigmas"} <= offered
    assert ("adamw.lr" in offered) == (name in ("Muon", "SOAP"))


def test_the_spec_must_be_a_string():
    with pytest.raises(TypeError, match="invalid spec: None"):
        build(None)


def test_a_stepper_keeps_the_sums_that_the_spec_asks_for():
    def summed(spec, **options):
        weight = torch.nn.Parameter(torch.ones(64, 64))
        stepper = fs.Stepper(fs.from_spec([weight], spec), accumulate=2, **options)
        stepper.optimize(weight.sum())
        return stepper.state_dict()["window"]["sums"].popitem()[1].dtype

    assert summed("adamw,sum_format=INT8") is torch.int8
    assert summed("adamw,sum_format=int8", sum_format="bf16") is torch.bfloat16
    assert summed("adamw,sum_format=none,offload_sums=false") is torch.float32


def test_a_bare_step_warns_that_it_keeps_no_sums():
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = fs.from_spec([weight], "sgd,lr=0.5,sum_format=int8")
    weight.sum().backward()
    with pytest.warns(RuntimeWarning, match="need a Stepper"):
        optimizer.step()
    assert weight.tolist() == [0.5] * 3
