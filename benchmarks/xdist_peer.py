"""The cases of plain_case.py as a pytest suite."""

import pytest
from plain_case import check_case, list_cases


@pytest.mark.parametrize("case", list_cases(), ids=lambda case: case.name)
def test_case(case):
    check_case(case)
