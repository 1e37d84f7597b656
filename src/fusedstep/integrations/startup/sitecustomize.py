"""Python imports this at startup under `fusedstep run`, in the script's process and in each one that the script starts.

It imports neither torch nor fusedstep, since a script may set variables that they read. It waits for the script's own
imports, and then redirects the making of an optimizer or a Trainer.
"""

from __future__ import annotations

import abc
import atexit
import importlib.machinery
import importlib.util
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

SPEC, MARKER, FIRST = "FUSEDSTEP_RUN_SPEC", "FUSEDSTEP_RUN_MARKER", "FUSEDSTEP_RUN_FIRST"  # in the environment
_NAMES = "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD Muon NAdam RAdam RMSprop Rprop SGD"


class ScriptRun:
    """What the command asked for, and what has come of it in this process."""

    def __init__(self) -> None:
        self.spec = os.environ.get(SPEC, "")
        self.trainer: Any = None  # while it is making its optimizer
        self._marker = os.environ[MARKER]  # a file by which a child process tells the first that it replaced something
        self._first = os.getpid() if os.environ.pop(FIRST, None) else None
        self._said: set[str] = set()
        self._has_replaced = False

    def say(self, line: str) -> None:
        """Once, and on the first rank only."""
        if line not in self._said and os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) in ("0", "-1"):
            print(f"fusedstep: {line}", file=sys.stderr, flush=True)
        self._said.add(line)

    def replaced(self, line: str) -> None:
        self.say(line)
        self._has_replaced = True
        if os.getpid() != self._first and os.path.isdir(os.path.dirname(self._marker)):
            os.close(os.open(self._marker, os.O_CREAT | os.O_WRONLY, 0o600))

    def finish(self) -> None:
        if os.getpid() != self._first:
            return
        if os.path.exists(self._marker):
            os.remove(self._marker)
        elif not self._has_replaced and not hasattr(sys, "last_value"):  # a traceback stays the last word
            self.say("warning: nothing was replaced, as the script made no optimizer that fusedstep can stand in for")


def _redirect_optimizers(optim: ModuleType, launch: ScriptRun) -> None:
    """Each of torch's classes gives way to a subclass that makes ours when called. Subclasses of that stay torch's."""
    originals: dict[type, type] = {}
    made_for: weakref.WeakKeyDictionary[Any, type] = weakref.WeakKeyDictionary()

    class Redirected(abc.ABCMeta):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls in originals:
                from fusedstep.integrations import takeover

                if (ours := takeover.optimizer(originals[cls], args, kwargs, launch)) is not None:
                    made_for[ours] = cls
                    return ours
            return super().__call__(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            is_made = isinstance(instance, optim.Optimizer) and instance in made_for
            return issubclass(made_for[instance] if is_made else type(instance), originals.get(cls, cls))

        @property
        def __signature__(cls) -> Any:
            """That of `__init__`, where `inspect` would otherwise show that of `__call__`."""
            import inspect

            signature = inspect.signature(cls.__init__)  # type: ignore[misc]
            return signature.replace(parameters=list(signature.parameters.values())[1:])

    for name in _NAMES.split():
        original = getattr(optim, name)
        stand_in = Redirected(name, (original,), {"__module__": original.__module__, "__doc__": original.__doc__})
        originals[stand_in] = original
        setattr(optim, name, stand_in)
        setattr(sys.modules[original.__module__], name, stand_in)


def _redirect_trainer(module: ModuleType, launch: ScriptRun) -> None:
    usual = module.Trainer.get_optimizer_cls_and_kwargs

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        from fusedstep.integrations import launched_trainer

        return object.__new__(launched_trainer.combined(cls, launch))

    def choose(args: Any, model: Any = None) -> Any:
        """A subclass may ask Trainer itself, which cannot read a spec. Its optimizer gets the spec when it is made."""
        from fusedstep.integrations import arguments

        return usual(arguments.without_spec(args), model)

    new.__wrapped__ = module.Trainer.__init__  # type: ignore[attr-defined]  # for `inspect.signature`
    module.Trainer.__new__ = staticmethod(new)
    module.Trainer.get_optimizer_cls_and_kwargs = staticmethod(choose)


class _AfterImport:
    """A finder for `sys.meta_path` that calls `action` with one module as soon as that has been imported."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._action = action
        self._has_acted = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        if name != self._name:
            return None
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and not self._has_acted:  # a loader may serve many modules
                    self._has_acted = True
                    self._action(module)

            spec.loader.exec_module = execute_and_act
        return spec


def _start() -> None:
    launch = ScriptRun()
    atexit.register(launch.finish)
    sys.meta_path.insert(0, _AfterImport("torch.optim", lambda module: _redirect_optimizers(module, launch)))
    sys.meta_path.insert(0, _AfterImport("transformers.trainer", lambda module: _redirect_trainer(module, launch)))

    # This module hides any other of its name, such as a distribution's, so that one runs now.
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if hidden is not None and hidden.loader is not None:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize" and MARKER in os.environ:
    _start()
