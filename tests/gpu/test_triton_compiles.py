"""What Triton and ptxas make of the kernels, for GPUs that need not be present."""

import pytest

build_kernels = pytest.importorskip("build_kernels", reason="needs Triton")
machine_code = pytest.importorskip("machine_code")
targets = pytest.importorskip("targets")
slow = pytest.mark.slow


@pytest.mark.parametrize(
    "target", ["sm_75", *(pytest.param(name, marks=slow) for name in ("sm_80", "sm_86", "sm_90")), "gfx942"]
)
def test_every_rule_and_format_compiles_to_vector_code_without_spills_atomics_or_needless_fp64(target):
    kernels = build_kernels.describe_all(target)
    assert len(kernels) > 10
    for name, code in kernels.items():
        assert not code["spills"], name
        assert not code["atomics"], name
        if not name.startswith(("fold", "scalars")):
            assert code["loads"], name
            # A thread's codes make less than the 16 bytes of a wide store.
            assert code["stores"] or name.startswith(("measure", "accumulate in torch.int8")), name
            assert target == "gfx942" or bool(code["fp64 in loops"]) == ("float64" in name), name


@pytest.mark.parametrize("name", dict.fromkeys([*targets.FORMATS, *targets.REGISTERS]))
def test_the_counts_of_adamws_kernels_on_sm_90(name):
    code = targets.code_of(name)
    assert code.barriers == 0
    assert code.registers <= targets.REGISTERS.get(name, 128)
    assert 10 < code.instructions <= targets.INSTRUCTIONS.get(name, 70)
    assert (code.before_waiting > 0.5) == (name in targets.INSTRUCTIONS or "measure" in name)


@slow
def test_no_pass_has_a_barrier_in_its_vector_loop():
    for name, kernel, signature in build_kernels.kernels(nvidia=True):
        if not name.startswith(("fold", "scalars")):
            cubin = build_kernels.compile_for(kernel, signature, build_kernels.TARGETS["sm_90"]).asm["cubin"]
            assert "BAR" not in {each.name for each in machine_code.vector_loop(machine_code.instructions(cubin))}, name


@pytest.mark.parametrize(("plain", "roomy", "lifts"), [(0, 0, False), (3, 0, True), (3, 3, False)])
def test_the_limit_on_registers_is_lifted_only_where_that_saves_spills(plain, roomy, lifts):
    options = build_kernels.build.fitted_options(True, lambda options: roomy if "maxnreg" in options else plain)
    assert ("maxnreg" in options) == lifts
