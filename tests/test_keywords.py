"""One table of options reaches every signature, docstring, spec and checkpoint, and the reference page."""

import copy
import dataclasses
import inspect
import pydoc
import re
import typing
from pathlib import Path

import pytest
import torch

import fusedstep as fs
from fusedstep import options
from fusedstep.optimizer import engine_of
from fusedstep.options import OPTIONS

PUBLIC = [
    getattr(module, name) for module in (fs, fs.clip, fs.loggers, fs.rules, fs.schedules) for name in module.__all__
]
CLASSES = [thing for thing in PUBLIC if inspect.isclass(thing)]
BUILT_IN = [cls for cls in CLASSES if issubclass(cls, fs.Optimizer) and not cls.__name__.endswith("Optimizer")]


def by_name(thing):
    return thing.__name__


@dataclasses.dataclass(frozen=True)
class ShrinkRule(fs.rules.Rule):
    """Shrinks the weight, and then steps against the gradient."""

    shrink: "float | None" = 0.5

    def update(self, w, g, s, step):
        return self.shrink * w - step.lr * g


class Shrink(fs.rules.RuleOptimizer, rule=ShrinkRule, lr=0.25, spec="keywords_shrink"):
    pass


class Counting(Shrink, spec="keywords_counting"):
    def __init__(self, params, start=0, **others):
        super().__init__(params, **others)
        self.start = start


def weights():
    param = torch.nn.Parameter(torch.ones(2, 2))
    param.grad = torch.ones(2, 2)
    return [param]


def static_keywords(function):
    """The TypedDict that an editor reads."""
    variable = list(inspect.signature(function).parameters)[-1]
    return typing.get_args(typing.get_type_hints(function)[variable])[0]


@pytest.mark.parametrize("maker", [*BUILT_IN, fs.Optimizer, fs.Muon.for_model, Shrink, Counting], ids=by_name)
def test_inspect_and_help_show_every_keyword(maker):
    function = maker.__init__ if inspect.isclass(maker) else maker
    shown = pydoc.render_doc(maker, renderer=pydoc.plaintext)
    for arguments in (inspect.signature(maker).parameters, inspect.signature(function).parameters):
        for name, option in OPTIONS.items():
            expected = "warmup_linear" if (maker, name) == (fs.BertAdam, "schedule") else option.default
            assert arguments[name].default == expected
            assert name in typing.get_type_hints(function)
            assert len(re.findall(rf"^ +{name}: ", maker.__doc__, re.MULTILINE)) == 1
            assert f" {name}: " in shown


@pytest.mark.parametrize("function", [*(cls.__init__ for cls in BUILT_IN), fs.Muon.for_model])
def test_an_editor_sees_the_same_keywords(function):
    code = function.__code__
    written = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    added = set(list(inspect.signature(function).parameters)[:-1]).difference(written)
    static, shown = typing.get_type_hints(static_keywords(function)), typing.get_type_hints(function)
    assert static == {name: shown[name] for name in added}


def test_the_engine_has_a_field_for_each_row():
    settings, groups = (
        {f.name: f.default for f in dataclasses.fields(c)} for c in (options.Settings, options.GroupOptions)
    )
    assert settings.keys() == set(options.SETTINGS)
    assert {name: (settings | groups)[name] for name in OPTIONS} == {name: row.default for name, row in OPTIONS.items()}


def test_the_reference_page_has_the_table():
    page = (Path(__file__).parents[1] / "docs" / "reference.md").read_text(encoding="utf-8")
    table = page.partition("## Keywords of every optimizer")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| `([^`]+)`(.*)", table, re.MULTILINE)
    found = {name: (default.replace('"', "'"), "per group too" in rest) for name, default, rest in rows}
    assert found == {name: (repr(row.default), name in options.GROUP_OPTIONS) for name, row in OPTIONS.items()}


@pytest.mark.parametrize("cls", BUILT_IN, ids=by_name)
def test_a_docstring_has_the_equation_the_arguments_an_example_and_the_paper(cls):
    text = cls.__doc__
    assert re.search(r"^    w = ", text, re.MULTILINE)
    assert set(re.findall(r"^    (\w+): ", text, re.MULTILINE)) == inspect.signature(cls).parameters.keys() - {
        "keywords"
    }
    assert f">>> optimizer = fs.{cls.__name__}(" in text
    assert re.search(r"Reference:\n.*(arXiv|\d{4})", text, re.DOTALL)


@pytest.mark.parametrize("thing", [*filter(callable, PUBLIC), Shrink], ids=lambda thing: thing.__qualname__)
def test_annotations_can_be_evaluated(thing):
    members = [thing]
    if inspect.isclass(thing):
        members += [getattr(thing, name, None) for name in dir(thing) if name == "__init__" or name[0] != "_"]
    for member in members:
        member = member.fget if isinstance(member, property) else member
        if inspect.isclass(member) or inspect.isfunction(member) or inspect.ismethod(member):
            assert not any(isinstance(hint, str) for hint in typing.get_type_hints(member).values())


@pytest.mark.parametrize("cls", BUILT_IN, ids=by_name)
def test_a_spec_takes_every_keyword(cls):
    name = cls.__name__.lower()
    defaults = {key: row.default for key, row in OPTIONS.items() if key != "capturable"}
    assert fs.from_spec(weights(), f"{name},lr=0.1,capturable=true", **defaults).param_groups[0]["capturable"] is True


def test_a_spec_with_a_model_takes_the_keywords_of_for_model():
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16))
    optimizer = fs.from_spec(model, "muon,beta2=0.9", overrides={"1.weight": "muon"}, betas=(0.8, 0.9))
    assert (optimizer.routing["1.weight"], optimizer.defaults["beta2"]) == ("muon", 0.9)
    assert {group["betas"] for group in optimizer.param_groups if not group["use_muon"]} == {(0.8, 0.9)}
    with pytest.raises(ValueError, match="unknown muon option 'overrides'"):
        fs.from_spec(weights(), "muon", overrides={})


@pytest.mark.parametrize("cls", [fs.SGD, Shrink], ids=by_name)
def test_a_keyword_that_is_not_passed_adds_no_key_to_the_groups(cls):
    assert cls(weights()).state_dict()["param_groups"][0].keys() & OPTIONS.keys() == {"master_weights", "state_format"}


def test_a_users_rule_shows_its_fields_and_its_docstring():
    arguments = inspect.signature(Shrink).parameters
    assert list(arguments)[:4] == ["params", "lr", "shrink", "maximize"]
    assert (arguments["lr"].default, arguments["shrink"].default) == (0.25, 0.5)
    assert typing.get_type_hints(Shrink.__init__)["shrink"] == float | None
    assert Shrink.__doc__.startswith(ShrinkRule.__doc__) and "    shrink: " in Shrink.__doc__
    with pytest.raises(TypeError, match=r"Shrink\(\) got an unexpected keyword 'clp'; did you mean 'clip'"):
        Shrink(weights(), clp=1)


def test_a_users_constructor_keeps_the_rules_options_beside_its_own():
    optimizer = fs.from_spec(weights(), "keywords_counting,start=3,shrink=0.25,lr=1,capturable=true")
    assert (optimizer.start, optimizer.defaults["shrink"], optimizer.defaults["lr"]) == (3, 0.25, 1)


@pytest.mark.parametrize("name", ["offload", "capturable", "differentiable"])
@pytest.mark.parametrize(("kind", "value"), [(bool, True), (float, 0.5)])
def test_a_rules_field_with_the_name_of_an_option_is_the_rules_alone(name, kind, value):
    def update(self, w, g, s, step):
        return w - step.lr * g * getattr(self, name)

    fields = [(name, kind, kind(0))]
    rule = dataclasses.make_dataclass(
        "OwnRule", fields, bases=(fs.rules.Rule,), namespace={"update": update}, frozen=True
    )

    class Own(fs.rules.RuleOptimizer, rule=rule, lr=1.0):
        pass

    params = weights()
    optimizer = Own(params)
    optimizer.load_state_dict(copy.deepcopy(Own(weights(), **{name: value}).state_dict()))
    optimizer.step()
    assert torch.equal(params[0], torch.full((2, 2), 1.0 - value))
    (read,) = engine_of(optimizer).groups.options
    assert not read.offload and not read.capturable


def test_the_base_class_says_that_it_has_no_rule():
    assert all(issubclass(cls, torch.optim.Optimizer) for cls in BUILT_IN) and len(BUILT_IN) >= 22
    with pytest.raises(TypeError, match=r"no update rule.*RuleOptimizer"):
        fs.Optimizer(weights(), {"lr": 0.1})
