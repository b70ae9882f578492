"""The basics assert their own claims, so each is run whole, with its defaults."""

import pytest
from lessons import BASICS, run_papermill


@pytest.mark.slow
@pytest.mark.parametrize("lesson", BASICS, ids=lambda path: path.stem)
def test_the_claims_hold_and_each_check_tells_right_from_wrong(lesson, real_data, tmp_path):
    run_papermill(lesson, {}, tmp_path)
