from tests.kernels.test_compile import most_shared_memory, pytestmark  # noqa: F401 (it marks these tests too)


def test_the_triton_kernels_compile_for_the_smallest_ampere_cards(pytestconfig):
    assert most_shared_memory(pytestconfig.rootpath, "86") <= 99 << 10
