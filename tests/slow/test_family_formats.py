"""Every family in every kind of quantized checkpoint that docs/models.md lists for it."""

import pytest

from tests.models.test_table import FOLLOWERS, FORMATS, assert_quantized_as_listed


@pytest.mark.parametrize("method", FORMATS)
@pytest.mark.parametrize("row", FOLLOWERS, ids=lambda row: row.name)
def test_it_matches_transformers_on_the_dequantized_weights(tmp_path, row, method):
    assert_quantized_as_listed(tmp_path, row, method)
