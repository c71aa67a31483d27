import functools

import pytest

from tests.encoder_decoders import MAIN_CASES, save_case


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Gives the folder of a case, which no test may change."""
    return functools.cache(lambda name: save_case(tmp_path_factory.mktemp("encoder"), name))


@pytest.fixture(scope="module", params=MAIN_CASES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def folder(folder_of, name):
    return folder_of(name)
