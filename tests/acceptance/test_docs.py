"""The manual's Python runs, its links lead somewhere, and its reference is complete."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

import gpuworkers
from gpuworkers.cli.main import COMMANDS
from gpuworkers.settings.config_file import load_settings
from gpuworkers.settings.schema import MODEL_KEYS, POOL_KEYS

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")])
RUN_ELSEWHERE = {"rabbitmq.md", "django.md", "flask.md", "tracing.md", "debugging.md"}
"""By test_rabbitmq.py and test_how_tos.py, which start what those examples need."""
RUN_HERE = [page for page in PAGES if page.name not in RUN_ELSEWHERE]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_each(site, sources):
    for source in sources:
        done = site.run(sys.executable, "-c", source)
        assert done.returncode == 0, source + done.stderr


def has_its_own_app(page):
    return any(source.startswith("# shop.py") for source in blocks(page, "python"))


@pytest.mark.parametrize("page", [*filter(has_its_own_app, RUN_HERE)], ids=lambda page: page.name)
def test_a_page_with_its_own_app_runs(site, page):
    """Blocks before the app make its files. The README has only the framework that `make demo` installs."""
    sources = blocks(page, "python")
    place = next(place for place, source in enumerate(sources) if source.startswith("# shop.py"))
    if page.name == "README.md":
        for name in ("torch", "jax", "onnxruntime"):
            (site.folder / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
        site.env["PYTHONPATH"] = str(site.folder)
    run_each(site, sources[:place])
    (site.folder / "shop.py").write_text(sources[place])
    site.name = "shop"
    site.up()
    run_each(site, sources[place + 1 :])


def test_the_other_pages_run_against_the_ready_made_app(ready_made):
    site = ready_made
    (site.folder / "footage").mkdir()
    photo = shutil.copy(ROOT / "tasks" / "samples" / "coffee.png", site.folder / "footage")
    Image.open(photo).convert("RGB").save(site.folder / "query.jpg")
    run_each(
        site, [each for page in RUN_HERE if not has_its_own_app(page) for each in blocks(page, "python")]
    )
    assert "coffee.png" in (site.folder / "hits.html").read_text()


def test_every_toml_block_is_a_valid_config(tmp_path):
    sources = [source for page in PAGES for source in blocks(page, "toml")]
    assert sources
    for source in sources:
        (tmp_path / "block.toml").write_text(source)
        load_settings(tmp_path / "block.toml")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_reference_names_every_public_name_command_and_setting():
    reference = (ROOT / "docs" / "reference.md").read_text()
    names = (*gpuworkers.__all__, *COMMANDS, *POOL_KEYS, *MODEL_KEYS)
    assert [name for name in names if f"`{name}" not in reference] == []
