"""Which cards a replica goes on: the least loaded, unless that would leave a larger model with no room."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..settings.schema import ModelSettings
from .accounting import Account, Claim

SEARCH_STEPS = 200_000
"""Where the search for a whole arrangement gives up. Twenty replicas on eight cards stay far below it."""
SPREAD_SEARCH_STEPS = 5_000
"""Spreading leads into more dead ends than packing does. A set that needs more steps is packed."""


@dataclass(frozen=True)
class ReplicaSpec:
    """What one replica of a model needs of the cards."""

    name: str
    size: int
    cards: frozenset[str]
    """The UUIDs that it may use."""
    count: int = 1
    """It needs `size` on this many of them."""

    @classmethod
    def of(cls, model: ModelSettings, allowed: Iterable[str]) -> "ReplicaSpec":
        return cls(model.name, model.size, frozenset(allowed), model.cards)


Cards = tuple[str, ...]
"""The UUIDs of one replica's cards: as many as it needs, or none."""


def choose(
    accounts: Sequence[Account],
    replica: ReplicaSpec,
    expected: Sequence[ReplicaSpec],
    preferred: Collection[str],
) -> list[Account]:
    """The best cards for one more replica, in the order of their indices. None, if too few have room."""
    chosen: list[str] = []
    after = accounts
    for _ in range(replica.count):
        ranked = [each.card.uuid for each in rank(after, replica.name, replica.size, expected)]
        if not (ranked := [uuid for uuid in ranked if uuid not in chosen]):
            return []
        chosen.append(min(ranked, key=lambda uuid: uuid not in preferred))
        after = with_replica(after, replica, chosen[-1:])
    return sorted((each for each in accounts if each.card.uuid in chosen), key=lambda each: each.card.index)


def with_replica(accounts: Sequence[Account], replica: ReplicaSpec, cards: Collection[str]) -> list[Account]:
    """The accounts as they will be once `replica` has its slots on `cards`."""
    claim = Claim(holder="planned", name=replica.name, size=replica.size, held=0)
    return [
        replace(each, claims=(*each.claims, claim)) if each.card.uuid in cards else each for each in accounts
    ]


def rank(
    accounts: Sequence[Account], name: str, size: int, expected: Sequence[ReplicaSpec] = ()
) -> list[Account]:
    """The cards that have room for one more slot, best first.

    Those of `expected` that have no slot yet should still fit afterwards. Next, a model's replicas spread
    out, and then the least loaded card wins, the one with the fewest slots, and the tightest fit.
    """
    absent = [each for each in expected if not any(account.replicas(each.name) for account in accounts)]
    absent.sort(key=_largest_first)

    def shut_out(account: Account) -> int:
        if not absent:
            return 0
        search = _Search(accounts, absent)
        search.put(ReplicaSpec(name, size, frozenset()), (account.card.uuid,), +1)
        placed = zip(absent, search.greedy(), strict=True)
        return sum(each.size * each.count for each, cards in placed if not cards)

    def cost(account: Account) -> tuple[int, ...]:
        crowding = account.replicas(name), account.load, len(account.claims)
        return shut_out(account), *crowding, account.free, account.card.index

    return sorted((account for account in accounts if account.admits(size)), key=cost)


def arrange(
    accounts: Sequence[Account], replicas: Sequence[ReplicaSpec], on_demand: Sequence[ReplicaSpec] = ()
) -> list[Cards]:
    """The cards of each replica. Where they cannot all fit, the largest go first and the rest get none.

    Those of `on_demand` take turns, so room is left for the largest of them that can have it.
    """
    unlike = {(each.size, each.cards, each.count): each for each in on_demand}
    for idle in sorted(unlike.values(), key=_largest_first):
        if all(cards := _arranged(accounts, [*replicas, idle], idle)):
            return cards[:-1]
    return _arranged(accounts, replicas)


def _arranged(
    accounts: Sequence[Account], replicas: Sequence[ReplicaSpec], idle: ReplicaSpec | None = None
) -> list[Cards]:
    def place(number: int) -> tuple[bool, int]:
        has_a_choice = len(replicas[number].cards) > replicas[number].count
        return has_a_choice, _largest_first(replicas[number])

    order = sorted(range(len(replicas)), key=place)
    ordered = [replicas[i] for i in order]
    spread, packed = _Search(accounts, ordered, spread=True, idle=idle), _Search(accounts, ordered)
    found = spread.whole(SPREAD_SEARCH_STEPS) or packed.whole(SPREAD_SEARCH_STEPS if idle else SEARCH_STEPS)
    cards = dict(zip(order, found or packed.greedy(), strict=True))
    return [cards[i] for i in range(len(replicas))]


def _largest_first(replica: ReplicaSpec) -> int:
    return -replica.size * replica.count


class _Search:
    """Backtracks over each replica's cards: by the tightest fit, or with `spread` by the fewest slots."""

    def __init__(
        self,
        accounts: Sequence[Account],
        replicas: Sequence[ReplicaSpec],
        *,
        spread: bool = False,
        idle: ReplicaSpec | None = None,
    ) -> None:
        """`idle` takes room, and adds no load."""
        self._replicas, self._spread, self._idle = replicas, spread, idle
        self._accounts = {account.card.uuid: account for account in accounts}
        self._free = {account.card.uuid: account.free for account in accounts if not account.drained}
        self._placed = Counter((claim.name, each.card.uuid) for each in accounts for claim in each.claims)
        self._slots = {account.card.uuid: len(account.claims) for account in accounts}
        self._users: Mapping[str, frozenset[int]] = {
            uuid: frozenset(i for i, replica in enumerate(replicas) if uuid in replica.cards)
            for uuid in self._free
        }
        self._steps = 0

    def whole(self, most_steps: int, first: int = 0) -> list[Cards] | None:
        remaining = self._replicas[first:]
        if not remaining:
            return []
        self._steps += 1
        smallest = min(replica.size for replica in remaining)
        usable = sum(free for free in self._free.values() if free >= smallest)
        if sum(replica.size * replica.count for replica in remaining) > usable:
            return None
        for cards in self._unlike_sets(self._choices(remaining[0]), remaining[0].count):
            if self._steps > most_steps:
                break
            self.put(remaining[0], cards, +1)
            if (rest := self.whole(most_steps, first + 1)) is not None:
                return [cards, *rest]
            self.put(remaining[0], cards, -1)
        return None

    def greedy(self) -> list[Cards]:
        found: list[Cards] = []
        for replica in self._replicas:
            best = tuple(self._choices(replica)[: replica.count])
            found.append(best if len(best) == replica.count else ())
            self.put(replica, found[-1], +1)
        return found

    def put(self, replica: ReplicaSpec, cards: Cards, sign: int) -> None:
        for uuid in cards:
            self._free[uuid] -= sign * self._accounts[uuid].taken_by(replica.size)
            self._placed[replica.name, uuid] += sign
            self._slots[uuid] += sign * (replica is not self._idle)

    def _unlike_sets(self, choices: Sequence[str], count: int) -> Iterator[Cards]:
        """Cards with the same room and the same possible users lead to the same dead ends."""
        if not count:
            yield ()
            return
        tried = set()
        for place in range(len(choices) - count + 1):
            uuid = choices[place]
            likeness = self._free[uuid], self._users[uuid], self._accounts[uuid].card.exclusive
            if likeness not in tried:
                tried.add(likeness)
                yield from ((uuid, *rest) for rest in self._unlike_sets(choices[place + 1 :], count - 1))

    def _choices(self, replica: ReplicaSpec) -> list[str]:
        def cost(uuid: str) -> tuple[int, ...]:
            return self._placed[replica.name, uuid], self._slots[uuid] * self._spread, self._free[uuid]

        fitting = (
            uuid for uuid, free in self._free.items() if uuid in replica.cards and free >= replica.size
        )
        return sorted(fitting, key=cost)
