"""Which card a slot goes on: replicas of a model spread out, and otherwise the tightest fit wins."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .accounting import Account

SEARCH_STEPS = 200_000
"""Where the search for a whole arrangement gives up. Twenty replicas on eight cards stay far below it."""


def rank(accounts: Sequence[Account], name: str, size: int) -> list[Account]:
    """The cards that have room for one more slot, best first."""
    fitting = [account for account in accounts if account.admits(size)]
    return sorted(fitting, key=lambda account: (account.replicas(name), account.free, account.card.index))


@dataclass(frozen=True)
class Replica:
    name: str
    size: int
    cards: frozenset[str]
    """The UUIDs that it may use."""


def arrange(accounts: Sequence[Account], replicas: Sequence[Replica]) -> list[str | None]:
    """A card for each replica. Where they cannot all fit, the largest go first and the rest get None."""
    order = sorted(range(len(replicas)), key=lambda i: (len(replicas[i].cards) > 1, -replicas[i].size))
    search = _Search(accounts, [replicas[i] for i in order])
    cards = dict(zip(order, search.whole() or search.greedy(), strict=True))
    return [cards[i] for i in range(len(replicas))]


class _Search:
    """Backtracks over the choices of `rank`, so its first try is what workers would do one by one."""

    def __init__(self, accounts: Sequence[Account], replicas: Sequence[Replica]) -> None:
        self._replicas = replicas
        self._free = {account.card.uuid: account.free for account in accounts if not account.drained}
        self._placed = Counter((claim.name, each.card.uuid) for each in accounts for claim in each.claims)
        self._users: Mapping[str, frozenset[int]] = {
            uuid: frozenset(i for i, replica in enumerate(replicas) if uuid in replica.cards)
            for uuid in self._free
        }
        self._steps = 0

    def whole(self, first: int = 0) -> list[str | None] | None:
        remaining = self._replicas[first:]
        if not remaining:
            return []
        self._steps += 1
        smallest = min(replica.size for replica in remaining)
        usable = sum(free for free in self._free.values() if free >= smallest)
        if self._steps > SEARCH_STEPS or sum(replica.size for replica in remaining) > usable:
            return None
        tried = set()
        for uuid in self._choices(remaining[0]):
            # Cards with the same room and the same possible users lead to the same dead ends.
            if (likeness := (self._free[uuid], self._users[uuid])) in tried:
                continue
            tried.add(likeness)
            self._put(remaining[0], uuid, +1)
            if (rest := self.whole(first + 1)) is not None:
                return [uuid, *rest]
            self._put(remaining[0], uuid, -1)
        return None

    def greedy(self) -> list[str | None]:
        cards: list[str | None] = []
        for replica in self._replicas:
            cards.append(uuid := next(iter(self._choices(replica)), None))
            if uuid is not None:
                self._put(replica, uuid, +1)
        return cards

    def _choices(self, replica: Replica) -> list[str]:
        fitting = [
            uuid for uuid, free in self._free.items() if uuid in replica.cards and free >= replica.size
        ]
        return sorted(fitting, key=lambda uuid: (self._placed[replica.name, uuid], self._free[uuid]))

    def _put(self, replica: Replica, uuid: str, sign: int) -> None:
        self._free[uuid] -= sign * replica.size
        self._placed[replica.name, uuid] += sign
