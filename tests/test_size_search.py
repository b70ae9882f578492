"""Which students and files the goal ``size`` makes and tests, when their drops are known."""

from itertools import pairwise
from types import SimpleNamespace

import pytest

from recipes.goals import size_students
from recipes.goals.search import Trial
from recipes.goals.size_files import FIRST_STEP_SIZE, MOST_FILES, Files


def files_of(searched, tested=None, enough_rows=True):
    """``searched`` and ``tested`` give a step size's drop, over the drop allowed, on each half of the tuning rows."""
    tested = tested or searched
    search = SimpleNamespace(trials=[], order=[], allowed=0.01, evaluating=1, left=1e6, reference=0, bound=float)
    search.test = SimpleNamespace(enough_rows=enough_rows)

    def test(trial):
        search.order.append(trial.step_size)
        return search.allowed * tested(trial.step_size)

    def make(step_size, test=False):
        test = test and enough_rows
        drop_share = (tested if test else searched)(step_size)
        search.trials.append(Trial(len(search.trials) + 1, "rounded", 1, drop_share, step_size=step_size, tested=test))

    files = Files(search, None, gptq=False)
    search.tested, files._make, files.gptq = test, make, True
    return files


def passing_up_to(step_size):
    return lambda step: (step / step_size) ** 2


@pytest.mark.parametrize("best", [0.1, 0.3, 0.45, 0.65, 0.9, 1.5, 4, 8])
def test_the_result_is_near_the_largest_step_size_that_passes_wherever_that_is(best):
    files = files_of(passing_up_to(best))
    assert best / 1.33 < files.passing()[-1].step_size <= best
    order = files.search.order
    assert all(a < b for a, b in pairwise(order)) and order[-2] <= best < order[-1] and len(files.made) <= MOST_FILES


def test_the_rows_of_the_test_say_when_to_stop_and_not_which_files_are_made():
    strict, lax = (files_of(passing_up_to(2), passing_up_to(best)) for best in (1.3, 2.5))
    assert strict.passing() and lax.passing()
    assert strict.search.order == lax.search.order[: len(strict.search.order)] != lax.search.order


def test_once_a_file_has_room_to_spare_the_others_read_only_the_rows_of_the_test():
    files = files_of(passing_up_to(2))
    assert len(files.passing()) > 3 and [trial.step_size for trial in files.made if not trial.tested] == [0.7]


def test_after_the_largest_file_has_failed_a_larger_one_is_tried_and_none_is_tested_twice():
    files = files_of(passing_up_to(2), passing_up_to(0.3))
    assert not files.passing() and files.search.order == [FIRST_STEP_SIZE]
    assert 0.15 < files.retry()[-1].step_size <= 0.3
    assert len(set(files.search.order)) == len(files.search.order)


@pytest.mark.parametrize("tested", [0.45, 2, 5])
def test_a_resumed_search_makes_no_file_that_the_first_run_passed_over(tested):
    files = files_of(passing_up_to(5), passing_up_to(tested))
    passed, made = files.passing() or files.retry(), files.made
    files._bounds.clear()
    assert files.passing() == passed and files.made == made


def test_no_file_is_made_without_the_time_to_test_it():
    files = files_of(passing_up_to(2), passing_up_to(0.3))
    files.search.left = 1
    assert not files.passing() and not files.retry() and len(files.made) == 1


@pytest.mark.parametrize("enough_rows", [True, False])
def test_on_too_few_rows_for_an_error_rate_a_file_must_pass_on_both_halves(enough_rows):
    files = files_of(passing_up_to(1), passing_up_to(2), enough_rows)
    assert (files.passing()[-1].step_size > 1) == enough_rows


def students(*tried):
    return [Trial(number, "taught", *each) for number, each in enumerate(tried, 1)]


@pytest.mark.parametrize(
    ("tried", "parent", "share"),
    [
        ([(0.5, 0.32)], 1, 0.4),  # it has much room, so it is pruned
        ([(0.5, 0.6)], 1, None),  # it is distilled into again
        ([(0.5, 0.2), (0.3, 2)], 1, None),  # that was too far, so its parent gets the time
        ([(0.5, 0.98)], None, 0.7),  # a larger one is made from the original
    ],
)
def test_the_next_student_follows_from_the_room_that_the_last_one_left(tried, parent, share):
    proposal = size_students.propose(students(*tried))
    assert (proposal.parent and proposal.parent.number, proposal.share) == (parent, pytest.approx(share))


def test_no_student_follows_one_that_is_far_too_small():
    assert size_students.propose(students((0.5, 4))) is None


@pytest.mark.parametrize(
    ("tried", "numbers"),
    [
        ([(0.5, 0.2), (0.3, 0.5)], [2, 1]),
        ([(0.5, 0.3), (0.42, 0.7)], [1]),  # the smaller one leaves too little for quantization
        ([(0.5, 0.5), (0.5, 0.6), (0.5, 0.9)], [2]),
        ([(0.8, 0.6)], []),
    ],
)
def test_the_student_that_promises_the_smallest_file_is_quantized_first_and_the_original_last(tried, numbers):
    search = SimpleNamespace(trials=students(*tried), allowed=0.01, job=SimpleNamespace(max_mb=None))
    assert [trial and trial.number for trial in size_students.to_quantize(search)] == [*numbers, None]
