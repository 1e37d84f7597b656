"""Tries an optimizer on what goes wrong in new rules, against the same rule on plain float64 tensors."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusedstep.compiler.formats.moments import Kind
from fusedstep.optimizer import Optimizer
from fusedstep.rules.custom.eager import Eager
from fusedstep.rules.custom.trials import Trial, can_fork_ranks
from fusedstep.util import checks

_SHAPES = ((37, 131), (131, 37), (6, 4, 3, 3), (70,))
_COARSE = 0.5  # of the distance moved: an error that rounding does not explain, even to 4 bits
_THROWN = 10  # times the largest move of an element in the reference


def check(
    optimizer: type[Optimizer],
    *,
    shapes: Sequence[Sequence[int]] = _SHAPES,
    steps: int = 6,
    tolerance: float = 1e-3,
    two_ranks: bool = True,
    **options: Any,
) -> dict[str, float]:
    """Runs `optimizer(params, **options)` against its rule on plain tensors, and raises AssertionError with the cause.

    It runs on every back end that this machine has, in fp32 and in bf16 with masters, and saves and loads halfway.
    Then it tries zero, tiny and huge gradients, low-bit state, and two ranks.

    Args:
        optimizer: The optimizer's class.
        shapes: Of the tensors. The first is taken twice. Default ones that `for_shape` refuses are left out.
        steps: The length of each run.
        tolerance: Of the runs on ordinary gradients with fp32 state, as a share of the distance that a tensor moved.
        two_ranks: Also shards the tensors over two forked processes. That needs Linux, and no process group yet.

    Returns:
        The error of each run that `tolerance` applies to.
    """
    if not (isinstance(optimizer, type) and issubclass(optimizer, Optimizer)):
        raise TypeError(f"check takes a subclass of RuleOptimizer, not {checks.shown(optimizer)}")
    tolerance = checks.number("tolerance", tolerance, above=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fusedstep skipped")  # a skip shows as an error
        trial, formats = _ordinary(optimizer, options, shapes, checks.integer("steps", steps, low=1))
        reference = _Reference(trial, "on ordinary gradients")
        reference.check_the_rule()
        errors = {}
        for backend, device in _backends():
            for dtype in (torch.float32, torch.bfloat16):
                name = f"{backend} on {device}, {str(dtype).removeprefix('torch.')}"
                errors[name] = reference.error(trial.run(backend, device, dtype), tolerance)
                if not errors[name] <= tolerance:
                    cause = _cause(trial, (backend, device, dtype), tolerance)
                    raise reference.failure(f"is off by {errors[name]:.2g} in {name}. {cause}")
        _check_harsh_gradients(trial)
        for format in formats:
            _check_low_bits(replace(trial, options=trial.options | {"state_format": format}), reference)
        if two_ranks and can_fork_ranks():
            error = errors["two ranks, float32"] = reference.error(trial.run_on_two_ranks(), tolerance)
            if not error <= tolerance:
                raise reference.failure(
                    f"is off by {error:.2g} on two ranks. A rule sees whole tensors and averaged gradients, so it must "
                    "not depend on the rank or on the number of ranks"
                )
    return errors


def _ordinary(
    optimizer: type[Optimizer], options: dict[str, Any], shapes: Sequence[Sequence[int]], steps: int
) -> tuple[Trial, list[str]]:
    """The trial that the others vary, and the low-bit formats to try."""
    rule = Trial(optimizer, options, [torch.zeros(tuple((shapes or _SHAPES)[0]), device="cpu")], []).rule()
    if shapes is _SHAPES:
        shapes = []
        for shape in _SHAPES:
            with contextlib.suppress(ValueError):
                rule.for_shape(shape)
                shapes.append(shape)
    if not shapes:
        raise ValueError(f"there is no shape to try: pass some that {optimizer.__name__} takes as shapes=")
    generator = torch.Generator().manual_seed(0)
    draws: list[list[Any]] = [
        [torch.randn(tuple(shape), generator=generator, device="cpu").bfloat16() for shape in (shapes[0], *shapes)]
        for _ in range(steps + 1)
    ]
    if steps > 1:
        draws[2][0] = None  # so that the two tensors of one shape have different counts
    formats = ["bf16", "int8", *(["int4"] if rule.four_bits else [])]
    if options.get("state_format", "fp32") != "fp32":
        formats = [options["state_format"]]
    return Trial(optimizer, options | {"state_format": "fp32"}, [x / 64 for x in draws[0]], draws[1:]), formats


class _Reference:
    """What a trial should end on. Making one checks that this is finite."""

    def __init__(self, trial: Trial, when: str, advice: str = "") -> None:
        self._trial = trial
        self._when = when
        self._eager: Eager = trial.reference()
        self.weights = self._eager.weights
        self.moves = [end - start for end, start in zip(self.weights, trial.start, strict=True)]
        for weight, state in zip(self.weights, self._eager.state, strict=True):
            if not weight.isfinite().all():
                bad = [f", and so is the moment {key!r}" for key, x in state.items() if not x.isfinite().all()]
                raise self.failure(
                    f"makes a weight of shape {list(weight.shape)} non-finite, even in float64{''.join(bad[:1])}. "
                    f"{advice or 'Run it with rules.Eager to see where'}"
                )

    def failure(self, problem: str) -> AssertionError:
        return AssertionError(f"{self._when}, {self._trial.optimizer.__name__} {problem}.")

    def check_the_rule(self) -> None:
        """For mistakes that need no kernel to show."""
        if not any(move.any() for move in self.moves):
            raise self.failure("leaves the weights as they were. If it has a `when=`, see that it holds in these steps")
        if self.error(self._trial.reference().weights, 1e-6) > 1e-6:
            raise self.failure(
                "gives other weights at each run, so ranks would drift apart and a resume would differ. A matrix "
                "function must depend on its argument alone: draw noise with randn_like, and keep state in moments"
            )
        for weight, state in zip(self.weights, self._eager.state, strict=True):
            for moment in self._eager.rule.for_shape(tuple(weight.shape)).moments():
                if moment.kind is not Kind.SIGNED and (state.get(moment.key, weight.abs()) < 0).any():
                    raise self.failure(f"makes {moment.key!r} negative, which a {moment.kind.name} cannot store")

    def error(self, found: Sequence[Tensor], tolerance: float) -> float:
        """The largest share of a tensor's move. Rounding its weight to fp32 at each step stays within `tolerance`."""
        shares = []
        for ours, expected, move in zip(found, self.weights, self.moves, strict=True):
            # The worst element in a thousand is left out, unless it is non-finite: a rule may jump, as a sign does.
            errors = (ours - expected).abs().flatten().sort().values
            error = float(errors[: len(errors) - len(errors) // 1000].norm()) if ours.isfinite().all() else math.inf
            rounding = len(self._trial.gradients) * 2.0**-23 * float(expected.norm())
            shares.append(error / (float(move.norm()) + rounding / tolerance or 1))
        return max(shares)


def _cause(trial: Trial, way: tuple[str, str, torch.dtype], tolerance: float) -> str:
    """Takes things away from a trial that has failed, until it passes."""

    def passes(simpler: Trial) -> bool:
        found = simpler.run(*way, resumes=False)
        return _Reference(simpler, "on ordinary gradients").error(found, tolerance) <= tolerance

    if passes(trial):
        return "It is right until it is saved and loaded, so it keeps something outside its moments and options"
    start = trial.start[1:2]
    alone = replace(trial, start=start, gradients=[gradients[1:2] for gradients in trial.gradients])
    twins = replace(trial, start=trial.start[:2], gradients=[gradients[:2] for gradients in trial.gradients])
    if passes(alone) and not passes(twins):
        return (
            "A tensor is right by itself, but not beside another of its shape. A matrix function gets a batch "
            "[matrices, rows, columns], and must treat each apart: write x.norm(dim=(1, 2), keepdim=True) for x.norm()"
        )
    return (
        "Either the rule needs more precision than fp32 has, as where it subtracts nearly equal numbers or inverts a "
        f"singular matrix, or a matrix function mixes the matrices of its batch{_on_inverses(trial)}"
    )


def _on_inverses(trial: Trial) -> str:
    """More advice, for a rule that keeps matrices of its own."""
    rule = trial.rule()
    moments = (moment for x in trial.start for moment in rule.for_shape(tuple(x.shape)).moments())
    advice = ". Before a negative power of a matrix, raise its eigenvalues to 1e-6 of the largest, not to a fixed ε"
    return advice if any(moment.shape for moment in moments) else ""


def _varied(trial: Trial, change: Callable[[int, Tensor], Tensor]) -> Trial:
    """`change` takes the number of a step, and a gradient."""
    gradients = [[g if g is None else change(k, g) for g in each] for k, each in enumerate(trial.gradients)]
    return replace(trial, gradients=gradients)


def _with_dead_lines(k: int, g: Tensor) -> Tensor:
    g = g.clone()
    if g.dim() > 1:
        g[0] = g[:, 0] = 0
    return g.index_fill(0, torch.tensor(0), 0) if g.dim() else g


def _check_harsh_gradients(trial: Trial) -> None:
    """A rule may be ill-conditioned on zeros, so there it need only stay finite."""
    guard = "Guard each division with an ε, or with where(divisor > 0, ..., 0)"
    with_zeros = {
        "when a gradient is all zeros, as LoRA's A has at first": _varied(trial, lambda k, g: g * (k % 3 > 0)),
        "when a row and a column of the gradient stay zero": _varied(trial, _with_dead_lines),
        "when a weight starts as zeros, as a bias does": replace(trial, start=[x * 0 for x in trial.start]),
    }
    for when, harsh in with_zeros.items():
        reference = _Reference(harsh, when, guard)
        for backend, device in _backends():
            if not all(weight.isfinite().all() for weight in harsh.run(backend, device, resumes=False)):
                raise reference.failure(f"makes a weight non-finite in {backend} on {device}. {guard}")
    advice = "Divide by a norm before taking high powers, so that nothing overflows or vanishes in fp32"
    advice += _on_inverses(trial)
    for scale in (1e-10, 1e10):
        harsh = _varied(trial, lambda k, g: g * scale)  # noqa: B023 (it is called at once)
        reference = _Reference(harsh, f"on gradients of about {scale:g}", advice)
        for backend, device in _backends():
            if not (error := reference.error(harsh.run(backend, device, resumes=False), _COARSE)) <= _COARSE:
                raise reference.failure(f"is off by {error:.2g} in {backend} on {device}. {advice}")


def _check_low_bits(trial: Trial, ordinary: _Reference) -> None:
    when = f"with state_format={trial.options['state_format']!r}"
    generator = torch.Generator().manual_seed(1)

    def uneven(k: int, g: Tensor) -> Tensor:
        """Neighbours differ in size by up to 1,000 times, and half of the elements have no gradient at a step."""
        sizes = torch.logspace(0, -3, 16, device="cpu").repeat(g.numel() // 16 + 1)[: g.numel()].view(g.shape)
        return g * sizes * (torch.rand(g.shape, generator=generator, device="cpu") < 0.5 if g.numel() > 16 else 1)

    reference = _Reference(harsh := _varied(trial, uneven), when)
    for found, start, move in zip(harsh.run("auto", "cpu"), trial.start, reference.moves, strict=True):
        largest, expected = float((found - start).abs().max()), float(move.abs().max())
        if not largest <= _THROWN * expected + 1e-6:
            raise reference.failure(
                f"moves an element by {largest:.2g}, and by at most {expected:.2g} in float64. A moment that it "
                "divides by must have the kind SQUARE or MAGNITUDE, which is never rounded to zero"
            )
    if not (error := ordinary.error(trial.run("auto", "cpu"), _COARSE)) <= _COARSE:
        raise reference.failure(f"is off by {error:.2g}. A moment that cannot bear rounding needs exact=True")


def _backends() -> Iterator[tuple[str, str]]:
    yield from (("numba", "cpu"), ("torch", "cpu"))
    if torch.cuda.is_available():
        yield "torch", "cuda"
        if importlib.util.find_spec("triton") is not None:
            yield "triton", "cuda"
    if torch.backends.mps.is_available():
        yield "torch", "mps"
