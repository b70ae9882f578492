"""What the goals' search rests on: the tuning rows, and the choice of the next point."""

import datasets
import pytest

from recipes.goals import training_rows
from recipes.goals.bisection import next_point
from recipes.measure import Predictor
from recipes.models import load_checkpoint


def test_no_tuning_row_or_piece_of_one_is_trained_on(trained, sample, tokenizer):
    whole = sample["train"][:]["text"]
    pool = datasets.Dataset.from_dict({"text": [*whole, *(" ".join(text.split()[:5]) for text in whole)]})
    tuning, _, texts = training_rows.split(Predictor.of(load_checkpoint(trained), pool), pool, 50, 0)
    held = [tokenizer.decode(ids[1:-1]) for ids in tokenizer(tuning[:]["text"])["input_ids"]]
    trained_on = [tokenizer.decode(text[0, 1:-1]) for text in texts]
    assert len(tuning) == 50 and len(trained_on) > 400
    assert not [text for text in trained_on if any(text in row for row in held)]


def searched(y):
    points, x = [], 1.5
    while x is not None:
        points.append((x, y(x)))
        x = next_point(points, 2, (1 / 32, 64), 1.1)
    return points


@pytest.mark.parametrize("edge", [0.05, 0.9, 1.5, 20])
@pytest.mark.parametrize("power", [1, 2, 4])
def test_the_search_ends_near_the_largest_value_that_passes(edge, power):
    points = searched(lambda x: (x / edge) ** power)
    assert edge / 1.17 < max(x for x, y in points if y <= 1) <= edge and len(points) < 10


@pytest.mark.parametrize(("y", "end"), [(0, 64), (1.001, 1 / 32), (1000, 1 / 32)])
def test_the_search_stops_at_either_end(y, end):
    assert searched(lambda x: y)[-1][0] == pytest.approx(end, rel=0.05)
