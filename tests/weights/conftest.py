import pytest
from weights_oracle import FORMS


@pytest.fixture(params=FORMS)
def form(request):
    return request.param
