"""A search over sketches gives what a search over the vectors gives, and reads few of them."""

from contextlib import closing, nullcontext

import numkong
import numpy as np
import pytest

from gpuworkers.cli import browse
from gpuworkers.tasks.media import blocks
from gpuworkers.tasks.media.database import Database
from gpuworkers.tasks.media.ranking import Scored, best_rows, best_stretches
from gpuworkers.tasks.media.schema import BLOCK_IDS
from gpuworkers.tasks.media.searching import Searcher
from gpuworkers.tasks.media.sketch import Query, Sketch, sketched
from gpuworkers.tasks.media.spaces import TEXT
from gpuworkers.tasks.media.store import Addition, Entry, FileState, Store

COUNT, WIDTH = 3000, 384


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


def _scenes(random):
    """Frames of a few shots, with a shared offset and some dimensions that dwarf the rest, as models give."""
    shots = random.standard_normal((30, WIDTH)).repeat(COUNT // 30, axis=0)
    vectors = 1 + shots + 0.2 * random.standard_normal((COUNT, WIDTH))
    vectors[:, :3] *= 20
    return vectors


KINDS = {
    "random": lambda random: random.standard_normal((COUNT, WIDTH)),
    "scenes": _scenes,
    "one-hot": lambda random: np.eye(WIDTH)[random.integers(WIDTH, size=COUNT)],
    "flat areas": lambda random: random.integers(1, 3, (COUNT, 8)).repeat(WIDTH // 8, axis=1),
    "all the same": lambda random: np.ones((COUNT, WIDTH)),
    "odd and narrow": lambda random: random.standard_normal((COUNT, 3)),
}


@pytest.fixture(params=KINDS, scope="module")
def searches(request):
    """For each of some queries, a function that scores the entries exactly, or else by their sketch."""
    random = np.random.default_rng(0)
    vectors = unit(KINDS[request.param](random))
    sketch = Sketch(*sketched(vectors))
    files = np.sort(random.integers(12, size=COUNT))
    files[-100:] = 12 + np.arange(100) // 3
    times = np.where(files < 12, np.arange(COUNT) // 2, np.nan)

    def scorer(query):
        exact = np.einsum("ij,j->i", vectors, query)

        def scored(sketched):
            bounds = exact.copy(), np.zeros_like(exact)
            if sketched:
                sketch.bound(Query.of(query), *bounds)
            return Scored(np.arange(COUNT), files, times, *bounds, exact.take)

        return scored

    strangers = unit(random.standard_normal((3, vectors.shape[1])))
    return [scorer(query) for query in (*vectors[::1000], *strangers)]


def test_scores_lie_within_their_bounds(searches):
    for scored in searches:
        exact, bounds = scored(sketched=False).scores, scored(sketched=True)
        assert np.mean((bounds.scores - bounds.doubts <= exact) & (exact <= bounds.scores)) > 0.999


def test_the_best_hits_are_those_of_sorting_everything(searches):
    for scored in searches:
        exact, bounds = scored(sketched=False).scores, scored(sketched=True)
        rows = best_rows(bounds, 20)
        assert rows.tolist() == np.argsort(-exact, kind="stable")[:20].tolist()
        assert bounds.scores[rows].tolist() == exact[rows].tolist()


@pytest.mark.parametrize("offset", [0, 12])
def test_moments_begin_and_end_where_exact_scores_put_them(searches, offset):
    for scored in searches:
        found, expected = (
            best_stretches(scored(each), 6, offset, 0.1, lambda _: 3) for each in (True, False)
        )
        assert found == expected != []


def video(number):
    return FileState(b"/%d.mp4" % number, 0, 0)


@pytest.fixture
def database(tmp_path):
    """Three blocks of random frames, in videos of half a block."""
    with closing(Database(tmp_path / "large.index", create=True)) as database:
        for number, frames in enumerate(np.split(VECTORS, 5)):
            entries = (Entry(time, None, None, vector) for time, vector in enumerate(frames))
            Store(database).add(video(number), "{}", Addition(0, None, "model", entries))
        yield database


VECTORS = unit(np.random.default_rng(1).standard_normal((5 * BLOCK_IDS // 2, 32)))


def test_a_search_loads_only_changed_blocks_and_reads_few_vectors(database, monkeypatch):
    store, searcher, query, reads = Store(database), Searcher(database), VECTORS[9000], []
    as_matrix, read_stored = blocks.as_matrix, blocks._read_stored
    for module in ("blocks", "searching"):
        monkeypatch.setattr(
            f"gpuworkers.tasks.media.{module}.as_matrix",
            lambda rows: reads.append(len(rows)) or as_matrix(rows),
        )
    monkeypatch.setattr(blocks, "_read_stored", lambda *given: reads.append(0) or read_stored(*given))

    def search(present):
        """How many stored blocks and how many vectors it read."""
        reads.clear()
        best = present[np.argsort(-VECTORS[present] @ query)[:10]]
        assert [hit.entry - 1 for hit in searcher.search(query, 10)] == best.tolist()
        return reads.count(0), sum(reads)

    everything = np.arange(len(VECTORS))
    assert search(everything) == (0, len(VECTORS))
    store.store_blocks()
    stored, vectors = search(everything)
    assert (stored, vectors < 500) == (3, True)

    store.remove([video(0).path])
    left = everything[BLOCK_IDS // 2 :]
    stored, vectors = search(left)
    assert (stored, 0 <= vectors - (BLOCK_IDS // 2 - 1) < 500) == (0, True)
    store.store_blocks()
    assert search(left)[0] == 1

    store.add(video(9), "{}", Addition(0, None, "model", [Entry(0, "cat", (0, 0, 1, 1), query)]))
    assert [hit.source for hit in searcher.search(query, 5, ["cat"])] == ["/9.mp4"]
    store.store_blocks()
    assert [hit.source for hit in searcher.search(query, 5, ["cat"])] == ["/9.mp4"]


def test_browse_has_laid_out_the_sketches_of_words_by_the_time_it_serves(database, tmp_path, monkeypatch):
    store, laid_out, when_serving, lay_out = Store(database), [], [], numkong.dots_pack
    store.note_text_wanted()
    store.add_text("model", dict(enumerate(VECTORS[:100], 1)))
    blocks.store_blocks(database, TEXT)
    monkeypatch.setattr(
        numkong, "dots_pack", lambda *given, **how: laid_out.append(1) or lay_out(*given, **how)
    )
    monkeypatch.setattr("gpuworkers.tasks.media.index._embed_text", lambda *_: ("model", VECTORS[0]))
    monkeypatch.setattr("gpuworkers.cli._media.workers", lambda *_: nullcontext())
    monkeypatch.setattr("gpuworkers.http.server.run", lambda *_, grace: when_serving.append(len(laid_out)))
    monkeypatch.setattr(browse, "state_folder", lambda name: tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    browse.command(["--index", str(tmp_path / "large.index"), "--port", "0"], standalone_mode=False)
    assert when_serving == [1]


@pytest.mark.parametrize("moments", [False, True])
def test_pages_follow_on_from_each_other(tmp_path, moments):
    with closing(Database(tmp_path / "small.index", create=True)) as database:
        for number, frames in enumerate(np.split(VECTORS[:60], [30, 50, *range(53, 60)])):
            entries = (Entry(10 * place, None, None, vector) for place, vector in enumerate(frames))
            Store(database).add(video(number), "{}", Addition(0, None, "model", entries))
        Store(database).store_blocks()
        search = Searcher(database).search
        pages = [search(VECTORS[0], 6, offset=offset, moments=moments) for offset in range(0, 66, 6)]

    assert [len(page) for page in pages] == [6] * 10 + [0]
    assert sorted(hit.entry for page in pages for hit in page) == list(range(1, 61))
    if moments:
        assert [sum(hit.source == "/0.mp4" for hit in page) for page in pages[:2]] == [2, 2]
