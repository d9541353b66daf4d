import pytest

from lorapod.core.units import format_usd


@pytest.mark.parametrize(
    ("usd", "text"),
    [
        (0, "$0.00"),
        (0.00001, "under $0.0001"),
        (0.0012, "$0.0012"),
        (0.032, "$0.032"),
        (0.05, "$0.05"),
        (1200, "$1,200.00"),
    ],
)
def test_money_has_no_more_decimals_than_it_needs(usd, text):
    assert format_usd(usd) == text
