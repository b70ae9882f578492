"""``compress`` and ``evaluate`` take what a Python user would pass, and refuse the rest."""

import numpy as np
import pytest

import recipes
from recipes import InputError


def test_numpy_numbers_and_arrays_do_what_pythons_do(trained, tmp_path):
    options = {
        "max_drop": np.float32(0.1),
        "threshold": np.float32(0.6),
        "show_changed": np.int64(2),
        "eval_rows": np.int64(60),
        "max_length": np.int32(32),
        "batch_size": np.int8(4),
        "threads": np.int64(1),
        "seed": np.uint8(3),
        "label_names": np.array(["negative", "positive"]),
    }
    made = recipes.compress(trained, "sample", minutes=np.int64(5), out=tmp_path, batch_invariant=np.True_, **options)
    for report in (recipes.Report.load(tmp_path), recipes.evaluate(tmp_path, "sample", baseline=trained, **options)):
        assert (report.max_drop, report.eval_rows, report.max_length, report.batch_size) == (0.1, 60, 32, 4)
        assert report.threshold["value"] == 0.6 and report.rows[-1].metrics == made.rows[-1].metrics


@pytest.mark.parametrize(
    "options",
    [
        {"max_drop": "0.01"},
        {"max_drop": True},
        {"max_drop": float("nan")},
        {"minutes": True},
        {"minutes": "5"},
        {"max_mb": True},
        {"max_mb": np.True_},
        {"batch_invariant": "false"},
        {"batch_invariant": np.array([True, False])},
        {"trust_code": "no"},
        {"seed": True},
        {"batch_size": None},
        {"batch_size": 2.5},
        {"threshold": "0.9"},
        {"label_names": "no"},
        {"label_names": {"no"}},
        {"out": None},
    ],
    ids=str,
)
def test_a_value_of_the_wrong_type_is_refused_by_name_before_any_work(options, tmp_path):
    with pytest.raises(InputError, match=f"^{next(iter(options))}"):
        recipes.compress("absent", tmp_path / "absent.csv", "size", **{"out": tmp_path / "out"} | options)
