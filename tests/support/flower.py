"""Flower on loopback, and a real browser for it."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from .site import BIN
from .waiting import PATIENCE_SECONDS, free_port

USER, PASSWORD = "ops", "sesame"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def start_flower(site, *flags, credentials=f"--basic-auth={USER}:{PASSWORD}"):
    port = free_port()
    flags = ["--address=127.0.0.1", f"--port={port}", credentials, *flags]
    return site.spawn(BIN / "celery", "-A", site.name, "flower", *flags), port


@contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@contextmanager
def logged_in(browser, user, password, **options):
    with browser.new_context(http_credentials={"username": user, "password": password}, **options) as context:
        context.set_default_timeout(PATIENCE_SECONDS * 1000)
        yield context.new_page()
