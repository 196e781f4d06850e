import pytest

from perception.sim import drivers


@pytest.fixture
def disabled_rendering(monkeypatch):
    monkeypatch.setattr(drivers, drivers.capture_camera_messages.__name__, lambda *_: [])
