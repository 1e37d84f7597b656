import pytest

from fusedstep import backends


@pytest.fixture
def uncompiled(monkeypatch):
    """Forgets which kernels were printed and probed, for a test that changes how that is done."""
    compiler = pytest.importorskip("fusedstep.backends.gpu.compiler")
    caches = (backends._probed, backends._probed_torch, backends._triton, compiler.kernel)
    monkeypatch.setattr(backends, "_warned", set())
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()
