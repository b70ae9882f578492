import pytest

from recipes.exercises import checking, sliders


def test_a_blank_exercise_is_reported_and_a_wrong_answer_is_raised(capsys):
    with checking():
        raise NotImplementedError
    with pytest.raises(AssertionError, match="a hint"), checking():
        raise AssertionError("a hint")
    assert capsys.readouterr().out == "Not solved yet.\n"


def test_sliders_draw_when_moved_and_not_before():
    drawn = []
    panel = sliders(lambda bits=4, scale=1.0: drawn.append((bits, scale)), bits=(2, 8), scale=(0.5, 2.0))
    assert drawn == []
    panel.children[0].value = 7
    panel.manual_button.click()
    assert drawn == [(7, 1.0), (7, 1.0)]
