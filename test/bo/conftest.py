import pytest


@pytest.fixture(autouse=True)
def disable_extension_build(monkeypatch):
    """Skip the compilation of BoTorch's optional C++ hypervolume kernel, which takes a minute."""
    monkeypatch.setattr("botorch.acquisition.multi_objective.logei._load_attempted", True)
