"""Opens the bodies of an order's calls, and makes of them the rows that the function is given."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import is_
from typing import Any

import msgspec

from ..broker.outage import through_outage
from ..calls.call import Call
from ..calls.capture import capture, is_immutable
from ..calls.values import decode
from ..declarations import TaskSpec
from ..errors import PayloadError
from ..runtime import Runtime
from .preparing import Preparers, thread_count
from .protocol import Order
from .tracing import Tracer
from .work import Item, Work

_from_bytes = msgspec.msgpack.decode


class Arguments:
    """Used by whichever thread has the `Work`. It owns the threads on which `prepare` runs."""

    def __init__(
        self,
        runtime: Runtime,
        tracer: Tracer,
        threads: int,
        too_large: Callable[[TaskSpec, str], Exception],
        on_stuck: Callable[[], None],
    ) -> None:
        self._runtime, self._tracer, self._too_large = runtime, tracer, too_large
        self._tasks = runtime.app.tasks
        self._cpus, self._on_stuck = threads, on_stuck
        self._preparers: dict[int, Preparers] = {}

    def open(self, order: Order) -> Work:
        runtime, payloads = self._runtime, self._runtime.payloads
        spec = runtime.tasks[order.task]
        work = Work(order, spec, self._tasks[order.task])
        references = [call.payload for call in order.calls.values() if call.payload]
        known = through_outage(lambda: payloads.read_many(references)) if len(references) > 1 else {}
        for tag, call in order.calls.items():
            if call.mailbox:
                items = work.items[tag] = self._open_live(spec, tag, call, known)
            else:
                items = work.items[tag] = [self._tracer.open(work, tag, payloads.unpacker(known).unpack)]
            deadline = call.deadline + order.clock_offset
            for item in items:
                item.deadline = deadline
                if item.args is not None:
                    _bind(spec, item, item.args, item.kwargs)
        return work

    def make_rows(self, work: Work, items: Sequence[Item]) -> None:
        """With `prepare`, this only sets it going. See `Work.await_rows`."""
        spec = work.spec
        if spec.prepare is None:
            self._prepare(spec, items)
        elif threads := thread_count(spec, self._cpus):
            if threads not in self._preparers:
                grace = self._runtime.model(spec.model).cancel_grace
                self._preparers[threads] = Preparers(threads, grace, self._on_stuck)
            self._preparers[threads].start(work, items, lambda item: self._prepare(spec, [item]))
        else:
            work.preparing.append(partial(self._prepare, spec, items))

    def replace(self, work: Work, item: Item, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Take the arguments that the app's code has passed on. Returns whether they have changed."""
        sent, keywords = item.sent, item.keywords
        _bind(work.spec, item, args, kwargs)
        if not (item.keywords.keys() == keywords.keys() and _same(item.keywords.values(), keywords.values())):
            pairs = sorted(item.keywords.items())
            item.key = tuple((name, repr(v) if is_immutable([v]) else id(v)) for name, v in pairs)
            return True
        return len(sent) != len(item.sent) or not _same(sent, item.sent)

    def _open_live(self, spec: TaskSpec, tag: str, call: Call, known: Mapping[str, bytes]) -> list[Item]:
        """A row that cannot be opened fails alone."""
        serializer, arity, names = self._tracer.arguments, call.arity, call.names
        items = [Item(tag, reader=(call.mailbox, n) if call.streams else None) for n in call.numbers]
        try:
            keywords, rows = self._body(call, known)
            sent = _from_bytes(keywords) if keywords else []
            shared = [decode(value, serializer) for value in sent]
        except Exception as error:
            for item in items:
                item.error = error
            return items
        key = None
        for item, row in zip(items, rows, strict=True):
            try:
                encoded = _from_bytes(row)
                values = [decode(value, serializer) for value in encoded]
                if names:
                    item.kwargs = dict(zip(names, values[arity:] + shared, strict=True))
                    if key is None or len(encoded) > arity:  # The sender's code may have other defaults.
                        key = spec.batch_key(
                            spec.keywords(dict(zip(names, encoded[arity:] + sent, strict=True)))
                        )
                    item.key = key
                item.args = values[:arity]
            except Exception as error:
                item.error = error
        return items

    def _body(self, call: Call, known: Mapping[str, bytes]) -> tuple[bytes, list[bytes]]:
        if (reference := call.payload) is None:
            return call.keywords, call.rows
        data = known.get(reference[0]) or through_outage(lambda: self._runtime.payloads.read(*reference))
        keywords, rows = _from_bytes(data, type=tuple[bytes, list[bytes]])
        if len(rows := rows[call.skip : call.skip + call.count]) != call.count:
            raise PayloadError(f"Payload {reference[0]} was cut short. Send the task again.")
        return keywords, rows

    def _prepare(self, spec: TaskSpec, items: Sequence[Item]) -> None:
        for item in items:
            try:
                item.row = spec.copy_of(item.sent)
                if spec.prepare is not None and item.error is None:
                    item.row = self._prepared(spec, item)
            except MemoryError as error:
                item.error = self._too_large(spec, repr(error))
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # Or they would keep an evicted variant.
                item.error = error

    def _prepared(self, spec: TaskSpec, item: Item) -> tuple[Any, ...]:
        shared = spec.shared(capture(item.keywords))
        if not (item.variant and spec.prepares_on_models_thread):
            return spec.prepared(self._runtime.loaded[spec.model], item.row, shared)
        with self._runtime.variant_cache(spec.model).holding(item.variant, waits=True) as variant:
            return spec.prepared(variant, item.row, shared)


def _bind(spec: TaskSpec, item: Item, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    try:
        item.sent, item.keywords = spec.row(args, kwargs), spec.keywords(kwargs) if kwargs else {}
        if spec.variant_by is not None:
            item.variant = spec.variant_of(item.sent, item.keywords)
        if spec.cost is not None:
            item.cost = spec.cost_of(item.sent)
    except Exception as error:
        item.error = error


def _same(these: Any, those: Any) -> bool:
    return all(map(is_, these, those))
