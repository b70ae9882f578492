"""The basics assert their own claims, so each is run whole, with its defaults."""

import pytest
from lessons import BASICS, run_papermill

import recipes


@pytest.mark.slow
@pytest.mark.parametrize("lesson", BASICS, ids=lambda path: path.stem)
def test_the_claims_hold_and_each_check_tells_right_from_wrong(lesson, tmp_path):
    try:
        recipes.load_data("sst2")
    except recipes.InputError as error:
        pytest.skip(f"needs SST-2, from the hub or RECIPES_DATA: {error}")
    run_papermill(lesson, {}, tmp_path)
