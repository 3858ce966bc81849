import pytest

from workbench.tui import dashboard


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(dashboard, "POLL_SECONDS", 0.1)
    monkeypatch.setattr(dashboard, "LINGER_SECONDS", 0.05)
    monkeypatch.delenv("WB_THEME", raising=False)
