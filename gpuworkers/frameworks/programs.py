"""Whether `run` can cap a program, as far as its command line tells."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_OPTIONS_WITH_A_VALUE = "WX"
_LAST_OPTIONS = "cm"
_OPTIONS_THAT_SKIP_THE_CAP = "EIS"
_FIRST_LINES_BYTES = 512


def why_uncapped(program: Sequence[str]) -> str | None:
    """What to warn of before `program` starts, unless it is a Python that will load the cap."""
    arguments = _python_arguments(program)
    if arguments is None:
        return (
            f"{Path(program[0]).name} is not a Python program, so it is pinned and counted but not capped. "
            "Any Python that it starts is capped, if it keeps what it finds in PYTHONPATH."
        )
    if skipping := [each for each in _options(arguments) if each in _OPTIONS_THAT_SKIP_THE_CAP]:
        return (
            f"Under Python's -{skipping[0]}, TensorFlow and PyTorch before 2.10 cannot be capped. "
            "Leave that option out."
        )
    return None


def _python_arguments(program: Sequence[str]) -> Sequence[str] | None:
    """What the interpreter is given, on the command line or on a script's first line."""
    if _PYTHON.fullmatch(Path(program[0]).name):
        return program[1:]
    try:
        with Path(shutil.which(program[0]) or program[0]).open("rb") as file:
            first, _, rest = file.read(_FIRST_LINES_BYTES).decode(errors="replace").partition("\n")
    except OSError:
        return None
    if not first.startswith("#!"):
        return None
    if rest.startswith("'''exec'"):  # How installers start a Python whose path is too long for "#!".
        return []
    words = first[2:].split()
    places = [place for place, word in enumerate(words) if _PYTHON.fullmatch(Path(word).name)]
    return words[places[0] + 1 :] if places else None


def _options(arguments: Sequence[str]) -> str:
    """The letters of the interpreter's own options, which end where the script begins."""
    letters, words = "", iter(arguments)
    for word in words:
        if not word.startswith("-") or word in ("-", "--"):
            break
        for place, letter in enumerate("" if word.startswith("--") else word[1:], 2):
            if letter in _LAST_OPTIONS:
                return letters
            if letter in _OPTIONS_WITH_A_VALUE:
                if place == len(word):
                    next(words, None)
                break
            letters += letter
    return letters
