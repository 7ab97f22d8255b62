"""Puts a question and its hits into words, and into the one template."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ..media.results import Hit, Moment, timecode
from ..sources import display_name

_HERE = Path(__file__).parent
_TEMPLATE = Environment(
    loader=FileSystemLoader(_HERE),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
).get_template("page.html")


@dataclass(frozen=True)
class Example:
    """A picture to find more like."""

    name: str
    address: str


@dataclass(frozen=True)
class Question:
    text: str | None = None
    example: Example | None = None
    labels: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.text or self.example or self.labels)

    def __str__(self) -> str:
        labels = " or ".join(self.labels)
        if not (self.text or self.example):
            return f"Objects labelled {labels}" if labels else "Hits"
        what = f"Like {self.example.name}" if self.example else f"“{self.text}”"
        return f"{what}, among objects labelled {labels}" if labels else what

    @property
    def legend(self) -> str:
        """What the order and the scores mean."""
        if self.text:
            return "The best fit for the words comes first."
        if self.example:
            return "Likeness is 1 for the same picture and 0 for an unrelated one. It is not a probability."
        return "Confidence is how sure the detector was of the label." if self.labels else ""

    def describe(self, score: float) -> str:
        """The cosine of words and a picture is small however well they fit, so it would only mislead."""
        if self.text:
            return ""
        if self.example:
            return f"likeness {score:z.2f}"
        return f"confidence {min(score, 0.99):.0%}" if self.labels else f"score {score:.3f}"


@dataclass(frozen=True)
class Card:
    """One hit. It has the address of its picture, or else the reason that there is none."""

    source: str
    time: float | None
    link: str
    picture: str | None = None
    problem: str | None = None
    label: str | None = None
    score: str = ""
    extent: str | None = None
    weak: bool = False
    data: Mapping[str, object] = field(default_factory=dict)
    """For the page's script."""

    @classmethod
    def of(cls, hit: Hit, question: Question, link: str) -> Card:
        extent = hit.extent if isinstance(hit, Moment) and hit.start != hit.end else None
        score = question.describe(hit.score)
        return cls(hit.source, hit.time, link, label=hit.label, score=score, extent=extent, weak=hit.weak)

    @property
    def path(self) -> str:
        return display_name(self.source)

    @property
    def name(self) -> str:
        return display_name(Path(self.source).name)

    @property
    def timecode(self) -> str | None:
        return None if self.time is None else timecode(self.time)


@dataclass(frozen=True)
class Controls:
    """What the page has only while a server is behind it."""

    index: str
    files: int
    labels: Mapping[str, int]
    """The number of files that show each."""
    has_text: bool
    kept: Mapping[str, str]
    """The part of the address that names the example, which stays when a label is picked."""
    max_upload_bytes: int
    next_page: str | None = None


def render(
    question: Question,
    cards: Sequence[Card],
    controls: Controls | None = None,
    notes: Sequence[str] = (),
    error: str | None = None,
) -> str:
    script, style, policy = _assets(is_served=controls is not None)
    page = _TEMPLATE.render(
        question=question,
        good=[card for card in cards if not card.weak],
        weak=[card for card in cards if card.weak],
        controls=controls,
        notes=notes,
        error=error,
        policy=policy,
        script=script,
        style=style,
    )
    return page.encode(errors="backslashreplace").decode()


@cache
def _assets(*, is_served: bool) -> tuple[str, str, str]:
    """The page's script, its style, and the content security policy that allows only those."""
    scripts = ["viewer.js", *(["player.js", "browse.js"] if is_served else ["saved.js"])]
    script, style = "\n".join(map(_read, scripts)), _read("page.css")
    sources = "'self'" if is_served else "data:"
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src {sources} data:; "
        f"media-src {sources} blob:; connect-src {sources}; form-action 'self'; base-uri 'none'"
    )
    return script, style, policy


def _read(name: str) -> str:
    return (_HERE / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
