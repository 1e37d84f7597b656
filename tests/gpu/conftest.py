import pytest

from fusedstep.backends import choice


@pytest.fixture
def uncompiled(monkeypatch):
    """Forgets which kernels were printed and probed, for a test that changes how that is done."""
    compiler = pytest.importorskip("fusedstep.backends.triton.build")
    caches = (choice._probed, choice._probed_torch, choice._triton, compiler.kernel)
    monkeypatch.setattr(choice, "_warned", set())
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()
