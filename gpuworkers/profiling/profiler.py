"""Surveys batch sizes under a roomy cap, finds the smallest cap for the best one, and proves the result."""

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from ..broker.ledger import Ledger
from ..declarations import TaskSpec
from ..devices.inventory import Inventory
from ..errors import GpuWorkersError
from ..runtime import Runtime
from ..settings.schema import ModelSettings
from ..settings.units import MiB, format_size
from ..slot import Slot
from ..slots.job import job_slot
from . import advice
from .findings import Point, Profile, Proof, Recommendation, Workload
from .trial import Trial, TrialError, loaded

ROOM_TO_GROW = 4
"""The survey's cap, over the model's present `memory`."""


@dataclass(frozen=True, kw_only=True)
class ProfileRequest:
    model: ModelSettings
    inputs: Mapping[str, tuple[Path, ...]]
    """The tasks to run, each with its files, or with none for its example."""
    max_batch: int
    seconds: float
    memory: int | None
    gpus: Sequence[str]
    wait: bool


def profile(runtime: Runtime, request: ProfileRequest, say: Callable[[str], None]) -> Profile:
    model, inventory = request.model, Inventory(runtime.settings, [request.model])
    gpus = inventory.allowed(model, request.gpus)
    memory = request.memory or _roomy_cap(runtime, inventory, model, gpus)
    name = f"profile {model.name}"
    with job_slot(
        runtime, name, memory, model.overhead, count=model.cards, gpus=gpus, wait=request.wait, model=model
    ) as job:
        slot = replace(
            job.slot, name=model.name, framework=model.framework, threads=model.threads or job.slot.threads
        )
        return _Profiler(runtime, inventory, request, slot, say).run()


def _roomy_cap(runtime: Runtime, inventory: Inventory, model: ModelSettings, gpus: Sequence[str]) -> int:
    """Takes free room beyond the model's own slot, but waits for no more than that slot."""
    if not gpus:
        return model.memory
    with runtime.connected() as broker:
        accounts = Ledger(broker).accounts(inventory.cards(gpus), runtime.settings.headroom)
    accounts = [account for account in accounts if not account.drained] or accounts

    def on_enough_cards(sizes: Iterable[int]) -> int:
        return min(heapq.nlargest(model.cards, sizes))

    least = min(model.size, on_enough_cards(account.capacity - account.others for account in accounts))
    room = max(least, on_enough_cards(account.free for account in accounts)) - model.overhead
    return min(ROOM_TO_GROW * model.memory, room // MiB * MiB) if room >= MiB else model.memory


class _Profiler:
    def __init__(
        self,
        runtime: Runtime,
        inventory: Inventory,
        request: ProfileRequest,
        slot: Slot,
        say: Callable[[str], None],
    ) -> None:
        self._runtime = runtime
        self._inventory = inventory
        self._request = request
        self._slot = slot
        self._say = say
        self._specs = [runtime.tasks[name] for name in request.inputs]
        self._load_seconds = 0.0
        self._notes = [
            f"{spec.name} was not run, since it has no example=. It may need more than is recommended here."
            for spec in runtime.tasks_of(slot.name)
            if spec.name not in request.inputs
        ]

    def run(self) -> Profile:
        surveys = {spec.name: self._survey(spec) for spec in self._specs}
        # The config has one `batch` a model, and no task may be pushed past what suits it.
        batch = min(
            (advice.best_batch(_rates(surveys[spec.name])) for spec in self._specs if spec.batch),
            default=None,
        )
        points = [point for survey in surveys.values() for point in survey]
        if batch == self._request.max_batch:
            self._notes.append(f"The largest batch tried, {batch}, was the best. Try a higher --max-batch.")
        gpu = self._slot.gpu
        if gpu is None:
            self._notes.append("Memory was not measured, since this ran on the CPU.")
            recommended, proof = Recommendation(batch=batch), None
        elif self._slot.framework == "other":
            recommended, proof = self._size_uncapped(batch)
        else:
            peak = max(point.peak_bytes or 0 for point in points if point.batch <= (batch or 1))
            recommended, proof = self._size(batch, guess=peak)
        return Profile(
            model=self._slot.name,
            framework=self._slot.framework,
            gpu=gpu,
            device=self._inventory.cards([gpu])[0].name if gpu else "CPU",
            load_seconds=self._load_seconds,
            points=points,
            recommended=recommended,
            proof=proof,
            notes=self._notes,
        )

    def _survey(self, spec: TaskSpec) -> list[Point]:
        """In a process of its own, so that its peaks are this task's."""
        points: list[Point] = []
        size, cap = 0, self._slot.memory_limit
        self._say(f"Loading {spec.model} to measure {spec.name}.")
        try:
            with self._loaded(cap) as trial:
                self._load_seconds = trial.load_seconds
                most = self._request.max_batch if spec.batch else 1
                listed = sorted({min(size, most) for size in spec.batch_sizes})
                for size in listed or advice.batch_sizes(most):
                    points.append(trial.measure(self._workload(spec, size, self._request.seconds)))
                    self._say(f"  Batch {size}: {points[-1].rate:,.1f} items a second.")
                    if advice.has_levelled_off(_rates(points)):
                        break
        except TrialError as error:
            if not points:
                what = f"{spec.name} failed on a single item" if size else f"{spec.model} failed to load"
                raise self._explained(what, error) from None
            why = f"does not fit in {format_size(cap)}" if error.out_of_memory else f"failed ({error})"
            self._notes.append(f"A batch of {size} of {spec.name} {why}, so none larger was tried.")
        return points

    def _size(self, batch: int | None, guess: int) -> tuple[Recommendation, Proof]:
        ceiling = self._slot.memory_limit

        def works(cap: int) -> bool:
            try:
                self._exercise(cap, batch, seconds=0)
            except TrialError:  # Short of memory, libraries fail in many ways, and some abort.
                self._say(f"  {format_size(cap)} is too little.")
                return False
            self._say(f"  {format_size(cap)} is enough.")
            return True

        self._say("Looking for the smallest cap that works.")
        smallest = advice.smallest_cap(works, guess, ceiling)
        memory = min(ceiling, advice.with_margin(smallest))
        if memory < advice.with_margin(smallest):
            self._notes.append(f"{format_size(memory)} was all the room there was, so it has little margin.")
        points, on_card = self._prove(memory, batch)
        # ONNX Runtime reports no pool. Too low a figure for it only makes the overhead look larger.
        pool = memory if self._slot.framework == "tensorflow" else points[-1].pool_bytes
        inside = int(smallest / advice.PRECISION) if pool is None else pool
        outside = None if on_card is None else max(0, on_card - inside)
        if outside is None:
            self._notes.append("NVML showed no use of this card, so `overhead` was not checked.")
        overhead = advice.with_margin(outside) if outside and outside > self._request.model.overhead else None
        return Recommendation(memory_bytes=memory, overhead_bytes=overhead, batch=batch), Proof(
            capped=True,
            smallest_cap_bytes=smallest,
            on_card_bytes=on_card,
            outside_cap_bytes=outside,
            points=points,
        )

    def _size_uncapped(self, batch: int | None) -> tuple[Recommendation, Proof]:
        points, on_card = self._prove(self._slot.memory_limit, batch)
        if on_card is None:
            memory = None
            self._notes.append("Memory was not measured, since NVML showed no use of this card.")
        else:
            memory = advice.with_margin(max(advice.LEAST_CAP_BYTES, on_card - self._request.model.overhead))
            self._notes.append('Nothing caps framework="other". This `memory` covers what NVML showed.')
        proof = Proof(capped=False, on_card_bytes=on_card, points=points)
        return Recommendation(memory_bytes=memory, batch=batch), proof

    def _prove(self, cap: int, batch: int | None) -> tuple[list[Point], int | None]:
        self._say(f"Running it afresh in {format_size(cap)}.")
        try:
            return self._exercise(cap, batch, self._request.seconds)
        except TrialError as error:
            raise self._explained(f"The recommendation of {format_size(cap)} did not hold", error) from None

    def _exercise(self, cap: int, batch: int | None, seconds: float) -> tuple[list[Point], int | None]:
        """Every task in one process, with short batches first: they fragment memory as real traffic does."""
        points = []
        with self._loaded(cap) as trial:
            for spec in self._specs:
                full = spec.within_sizes(batch) if spec.batch and batch else 1
                for short in sorted({1, full // 2 + 1} - {full}):
                    trial.measure(self._workload(spec, short, 0))
                points.append(trial.measure(self._workload(spec, full, seconds)))
            return points, trial.gauge.most

    def _loaded(self, cap: int) -> AbstractContextManager[Trial]:
        slot = self._slot
        fraction = slot.memory_fraction and slot.memory_fraction * cap / slot.memory_limit
        return loaded(
            self._runtime, self._inventory, replace(slot, memory_limit=cap, memory_fraction=fraction)
        )

    def _workload(self, spec: TaskSpec, batch: int, seconds: float) -> Workload:
        return Workload(spec.name, batch, self._request.inputs[spec.name], seconds)

    def _explained(self, what: str, error: TrialError) -> GpuWorkersError:
        if error.output:
            self._say(error.output)
        if error.out_of_memory:
            remedy = f"The survey had {format_size(self._slot.memory_limit)}. Give it more with --memory."
        else:
            remedy = "Mend the hook, the task or its input" + (
                "; the output is above." if error.output else "."
            )
        return GpuWorkersError(f"{what}: {error}. {remedy}")


def _rates(points: Sequence[Point]) -> dict[int, float]:
    return {point.batch: point.rate for point in points}
