"""The wrapper round the check of a lesson's exercise."""

from collections.abc import Iterator
from contextlib import contextmanager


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
