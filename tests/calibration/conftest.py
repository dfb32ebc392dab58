import pytest
from calibration_models import ResNet, images, ready

import warploom as wl


@pytest.fixture(scope="session")
def resnet():
    return ready(ResNet)


@pytest.fixture(scope="session")
def calibrated(resnet):
    """Tests that change it take a copy."""
    return wl.calibrate(resnet, images(32).split(16))
