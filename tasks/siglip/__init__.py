"""SigLIP gives pictures and words unit vectors that can be compared. Importing this needs no ML package."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpuworkers import ConfigError

from ..vision.runtime import load_model

if TYPE_CHECKING:
    from gpuworkers import Slot

    from .model import Siglip

__all__ = ["check_text", "load"]

MAX_CHARACTERS = 1000


def load(slot: Slot) -> Siglip:
    siglip: Siglip = load_model("siglip", f"{__name__}.model:Siglip", slot)
    return siglip


def check_text(text: object) -> None:
    """Refuse what describes nothing. The model drops punctuation, so that alone does not count."""
    if not isinstance(text, str):
        raise ConfigError(f"The text is of type {type(text).__name__}. Give the words as a str.")
    if len(text) > MAX_CHARACTERS:
        raise ConfigError(f"The text has {len(text):,} characters. Give at most {MAX_CHARACTERS:,}.")
    if not any(map(str.isalnum, text)):
        raise ConfigError('The text has no words. Describe what to find, such as "a cat on a sofa".')
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ConfigError("The text is not valid Unicode. Type it in a terminal that uses UTF-8.") from None
