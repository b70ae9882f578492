"""What the lessons' exercises and sliders are made with."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def checking() -> Iterator[None]:
    """Say whether the assertions in the block pass. A wrong answer raises their ``AssertionError``.

    An exercise that is still blank raises ``NotImplementedError``, which is only reported, so that Run All goes on.
    """
    try:
        yield
    except NotImplementedError:
        print("Not solved yet.")
    else:
        print("Correct.")


def sliders(plot: Callable[..., None], **ranges: Any) -> Any:
    """Give ``ipywidgets.interactive(plot, **ranges)``, which here draws nothing until a slider is moved.

    A widget that draws at once can hang papermill and nbconvert: https://github.com/jupyter/nbclient/issues/312.
    """
    import ipywidgets  # it is in the `notebooks` extra

    panel = ipywidgets.interactive(plot, {"manual": True, "manual_name": "Draw"}, **ranges)
    for slider in panel.kwargs_widgets:
        slider.continuous_update = False  # a plot is too slow to follow the mouse
        slider.style.description_width = "initial"
        slider.layout.width = "30em"
        slider.observe(panel.update, names="value")
    return panel
