"""A type checker follows a task from its function to its callers."""

import re
import subprocess
import sys
from pathlib import Path

SOURCE = """
from collections.abc import Iterator
from typing import Any
from gpuworkers import GpuPool, Slot

app: Any
gpu = GpuPool(app)

@gpu.model(memory="1GiB", framework="other")
def net(slot: Slot) -> int: ...

@gpu.task(model=net)
def explain(model: int, query: str) -> bytes: ...

@gpu.task(model=net, batch=8)
def score(model: int, queries: list[str]) -> list[float | Exception]: ...

@gpu.task(model=net, cost=len, max_cost=100, fair_by="query", deadline="2s")
def tell(model: int, query: str) -> Iterator[str]: ...

reveal_type(tell.delay("q").get())
reveal_type(explain.delay("q").get())
reveal_type(next(score.imap(["q"])))
async def main() -> None:
    reveal_type(await score.acall("q"))
explain.delay(1)
"""


def test_results_and_arguments_have_their_types(tmp_path):
    (tmp_path / "shop.py").write_text(SOURCE)
    options = ["--follow-imports=silent", "--no-site-packages", "--ignore-missing-imports"]
    environment = {"MYPYPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "mypy", *options, "--disable-error-code=empty-body", "shop.py"]
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    revealed = re.findall(r'Revealed type is "(.*)"', output.replace("builtins.", ""))
    assert revealed == ["list[str]", "bytes", "float", "float"], output
    assert re.findall(r"shop.py:(\d+): error", output) == [str(len(SOURCE.splitlines()))], output
