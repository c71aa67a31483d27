"""Rewrites patterns without look-arounds, which llguidance lacks.

A look-ahead at the start is a pattern of its own that the text must also match. Any other look-around is compiled away:
the pattern becomes a deterministic automaton, which is minimized and written as a plain pattern again.
"""

import array
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import TypeAlias

import regex

from headlong.inputs.text.schemas.budget import Budget, OverBudgetError
from headlong.inputs.text.schemas.patterns import (
    ANY,
    ANY_TEXT,
    END,
    START,
    Chars,
    Choice,
    Concat,
    Look,
    Node,
    Repeat,
    walk,
)

_Ranges: TypeAlias = tuple[tuple[int, int], ...]  # of code points, each with its end left out
# One way for the match to go on: a place in the pattern, and its open look-aheads, each as (positive, state).
_Thread: TypeAlias = "tuple[int, frozenset[tuple[bool, _State]]]"
_State: TypeAlias = "frozenset[_Thread]"

_DONE = 0  # the place after the pattern, where any text may follow
_MATCHED: _Thread = (_DONE, frozenset())
_MAX_STATES = 400
_MAX_LENGTH = 20_000  # of a pattern that is written from an automaton
_ASCII_COST, _UNICODE_COST = 50, 5000  # steps, to find the members of a class
_BEYOND_ASCII = regex.compile(r"\\[^\Wnrtfv]|\(\?|\[:")
_NUM_CHARACTERS = 0x110000
_SURROGATES = range(0xD800, 0xE000)
_NOTHING = r"[^\s\S]"


def split(tree: Node) -> list[Node]:
    """Splits off leading look-aheads. A text matches `tree` if it matches all of the returned patterns."""
    if not isinstance(tree, Concat) or tree.parts[:1] != (START,):
        return [tree]
    looks = list(itertools.takewhile(lambda part: isinstance(part, Look), tree.parts[1:]))
    own = [look.body if isinstance(look, Look) and look.positive and not look.behind else look for look in looks]
    return [Concat((START, *_parts(each))) for each in (Concat(tree.parts[1 + len(looks) :]), *own)]


def write_exactly(tree: Node, budget: Budget) -> str:
    """Raises ValueError if that would take too long a pattern, or a look-behind holds a look-around."""
    if not any(isinstance(node, Look) for node in walk(_unanchored(tree)[1])):
        return write_loosely(tree, budget)
    automaton = _Automaton(tree, budget)
    return f"^(?:{_write_automaton(*_minimize(*automaton.tabulate(), budget), automaton.letters, budget)})$"


def write_loosely(tree: Node, budget: Budget) -> str:
    """Leaves the look-arounds out."""

    def write(node: Node) -> str:
        match node:
            case Chars(source):
                return _write_class(ranges[source])
            case Concat(parts):
                return "".join(map(write, parts))
            case Choice(options):
                return f"(?:{'|'.join(map(write, options))})"
            case Repeat(body, least, most):
                return f"(?:{write(body)}){{{least},{'' if most is None else most}}}"
        return ""

    ranges = _classes(tree, budget)
    start, middle, end = _unanchored(tree)
    return f"{start}(?:{write(middle)}){end}"


def _parts(tree: Node) -> tuple[Node, ...]:
    return tree.parts if isinstance(tree, Concat) else (tree,)


def _unanchored(tree: Node) -> tuple[str, Node, str]:
    parts = _parts(tree)
    starts, ends = parts[:1] == (START,), parts[-1:] == (END,)
    return "^" * starts, Concat(parts[starts : len(parts) - ends]), "$" * ends


def _classes(tree: Node, budget: Budget) -> dict[str, _Ranges]:
    sources = sorted({node.source for node in walk(tree) if isinstance(node, Chars)})
    budget.spend(sum(_UNICODE_COST if _needs_unicode(source) else _ASCII_COST for source in sources))
    return {source: _search(source) for source in sources}


def _needs_unicode(source: str) -> bool:
    """Whether a class must be searched beyond ASCII. The others match all non-ASCII characters, or none."""
    return source != ANY and len(source) > 1 and (not source.isascii() or bool(_BEYOND_ASCII.search(source)))


@functools.lru_cache(256)
def _search(source: str) -> _Ranges:
    if len(source) == 1 and not source.isascii():
        return ((ord(source), ord(source) + 1),)
    characters = _all_characters() if _needs_unicode(source) else "".join(map(chr, range(129)))
    try:
        runs = [run.span() for run in regex.finditer(f"(?:{source})++", characters, concurrent=True)]
    except regex.error as error:
        raise ValueError(f"{error} in {source:.40}") from None
    return tuple((start, _NUM_CHARACTERS if end == len(characters) else end) for start, end in runs)


@functools.cache
def _all_characters() -> str:
    return array.array("I", range(_NUM_CHARACTERS)).tobytes().decode("utf-32-le", "surrogatepass")


def _write_class(ranges: Iterable[tuple[int, int]]) -> str:
    runs: list[list[int]] = []
    for start, end in sorted(ranges):
        if runs and runs[-1][1] == start:
            runs[-1][1] = end
        else:
            runs.append([start, end])
    members = []
    for start, end in runs:
        first = _SURROGATES.stop if start in _SURROGATES else start
        last = _SURROGATES.start - 1 if end - 1 in _SURROGATES else end - 1
        if first <= last:
            members.append(f"\\x{{{first:x}}}" + (f"-\\x{{{last:x}}}" if first < last else ""))
    return f"[{''.join(members)}]" if members else _NOTHING


class _Automaton:
    """Searches a text for a pattern. A letter is a set of characters that no part of the pattern tells apart."""

    def __init__(self, tree: Node, budget: Budget) -> None:
        self._budget = budget
        classes = _classes(Concat((ANY_TEXT, tree)), budget)
        cuts = sorted({cut for ranges in classes.values() for pair in ranges for cut in pair})
        budget.spend(len(cuts) * len(classes))
        letters: defaultdict[frozenset[str], list[tuple[int, int]]] = defaultdict(list)
        edges = {source: {cut for pair in ranges for cut in pair} for source, ranges in classes.items()}
        inside: frozenset[str] = frozenset()
        for start, end in itertools.pairwise(cuts):
            inside ^= {source for source in classes if start in edges[source]}
            letters[inside].append((start, end))
        self.letters = list(letters.values())
        self._members = list(letters)

        # Each place in the pattern is an index into these: its node, and the index of what follows.
        self._places: list[tuple[Node, int]] = [(Concat(()), _DONE)]
        self._indices: dict[tuple[int, int], int] = {}
        self._remainders: dict[int, Repeat] = {}
        self._behind = [node for node in walk(tree) if isinstance(node, Look) and node.behind]
        if any(isinstance(node, Look) for look in self._behind for node in walk(look.body)):
            raise ValueError("a look-behind holds a look-around")
        self._root = self._place(ANY_TEXT, self._place(tree, _DONE))

    def tabulate(self) -> tuple[list[list[int]], list[bool]]:
        """For each state, of which 0 is the first: where each letter leads, and whether the text may end."""
        # Beside the pattern runs a search for each look-behind's body, which tells where that ends.
        searches = [self._place(ANY_TEXT, self._place(look.body, _DONE)) for look in self._behind]
        trackers = tuple(self._open(place, set()) for place in searches)
        states = [(self._open(self._root, self._holding(trackers)), trackers)]
        numbers = {states[0]: 0}
        table = []
        for state, trackers in states:  # which grows meanwhile
            row = []
            for members in self._members:
                moved = tuple(self._step(tracker - {_MATCHED}, members, set()) for tracker in trackers)
                after = self._step(state, members, self._holding(moved))
                target = (frozenset({_MATCHED}) if _MATCHED in after else after, moved)
                if target not in numbers:
                    numbers[target] = len(states)
                    states.append(target)
                row.append(numbers[target])
            if len(states) > _MAX_STATES:
                raise OverBudgetError
            table.append(row)
        return table, [_accepts(state) for state, _ in states]

    def _holding(self, trackers: tuple[_State, ...]) -> set[int]:
        pairs = zip(self._behind, trackers, strict=True)
        return {id(look) for look, tracker in pairs if (_MATCHED in tracker) == look.positive}

    def _place(self, node: Node, then: int) -> int:
        if (key := (id(node), then)) not in self._indices:
            self._indices[key] = len(self._places)
            self._places.append((node, then))
        return self._indices[key]

    def _open(self, place: int, holding: set[int], conditions: frozenset[tuple[bool, _State]] = frozenset()) -> _State:
        """The epsilon closure: the threads from `place` that wait for a character, or are done."""
        threads, seen, pending = set(), set(), [(place, conditions)]
        while pending:
            self._budget.spend()
            if (thread := pending.pop()) in seen:
                continue
            seen.add(thread)
            (node, then), conditions = self._places[thread[0]], thread[1]
            match node:
                case _ if thread[0] == _DONE or isinstance(node, Chars):
                    threads.add(thread)
                case Concat(parts):
                    pending.append(
                        (functools.reduce(lambda at, part: self._place(part, at), parts[::-1], then), conditions)
                    )
                case Choice(options):
                    pending += [(self._place(option, then), conditions) for option in options]
                case Repeat(body, least, most):
                    if least == 0:
                        pending.append((then, conditions))
                    if most != 0:
                        pending.append((self._place(body, self._place(self._remainder(node), then)), conditions))
                case Look(behind=True):
                    pending += [(then, conditions)] if id(node) in holding else []
                case Look(body, positive=positive):
                    ahead = self._open(self._place(body, _DONE), holding)
                    if (left := _settle([*conditions, (positive, ahead)])) is not None:
                        pending.append((then, left))
        return frozenset(threads)

    def _remainder(self, node: Repeat) -> Repeat:
        if node.least == 0 and node.most is None:
            return node
        if id(node) not in self._remainders:
            self._remainders[id(node)] = Repeat(node.body, max(node.least - 1, 0), node.most and node.most - 1)
        return self._remainders[id(node)]

    def _step(self, state: _State, members: frozenset[str], holding: set[int]) -> _State:
        threads: set[_Thread] = set()
        for place, conditions in state:
            self._budget.spend()
            node, then = self._places[place]
            if not isinstance(node, Chars) or node.source in members:
                left = _settle([(positive, self._step(ahead, members, holding)) for positive, ahead in conditions])
                threads |= set() if left is None else self._open(then, holding, left)
        return frozenset(threads)


def _settle(conditions: list[tuple[bool, _State]]) -> frozenset[tuple[bool, _State]] | None:
    """The look-aheads that are still open, or None if one has failed."""
    if any(not state if positive else _MATCHED in state for positive, state in conditions):
        return None
    return frozenset((positive, state) for positive, state in conditions if state and _MATCHED not in state)


def _accepts(state: _State) -> bool:
    return any(
        place == _DONE and all(_accepts(ahead) == positive for positive, ahead in conditions)
        for place, conditions in state
    )


def _minimize(table: list[list[int]], accepts: list[bool], budget: Budget) -> tuple[list[list[int]], list[bool]]:
    """Moore's algorithm. State 0 stays the first."""
    blocks, count = [int(each) for each in accepts], 0
    while count < (count := len(set(blocks))):
        budget.spend(len(table))
        numbers: dict[tuple[int, ...], int] = {}
        signatures = [(block, *(blocks[target] for target in row)) for block, row in zip(blocks, table, strict=True)]
        blocks = [numbers.setdefault(signature, len(numbers)) for signature in signatures]
    kept = [blocks.index(block) for block in range(count)]
    return [[blocks[target] for target in table[state]] for state in kept], [accepts[state] for state in kept]


def _write_automaton(
    table: list[list[int]], accepts: list[bool], letters: list[list[tuple[int, int]]], budget: Budget
) -> str:
    """Removes one state after another, the cheapest first, and leaves patterns on the edges that passed through it."""
    first, last = -1, -2
    out: defaultdict[int, dict[int, str]] = defaultdict(dict)
    into: defaultdict[int, set[int]] = defaultdict(set)

    def connect(source: int, target: int, pattern: str) -> None:
        budget.spend()
        other = out[source].get(target)
        out[source][target] = pattern if other is None else f"(?:{other}|{pattern})"
        into[target].add(source)
        if len(out[source][target]) > _MAX_LENGTH:
            raise OverBudgetError

    def cost(state: int) -> tuple[int, int]:
        before = [len(out[source][state]) for source in into[state] - {state}]
        after = [len(pattern) for target, pattern in out[state].items() if target != state]
        loop = len(out[state].get(state, ""))
        return sum(before) * len(after) + sum(after) * len(before) + loop * len(before) * len(after), state

    connect(first, 0, "")
    for state, row in enumerate(table):
        for target in sorted(set(row)):
            ranges = [pair for letter, to in zip(letters, row, strict=True) if to == target for pair in letter]
            connect(state, target, _write_class(ranges))
        if accepts[state]:
            connect(state, last, "")
    left = set(range(len(table)))
    while left:
        budget.spend(len(left))
        left.remove(state := min(left, key=cost))
        loop = f"(?:{out[state].pop(state)})*" if state in out[state] else ""
        for source in sorted(into.pop(state) - {state}):
            before = out[source].pop(state)
            for target, after in out[state].items():
                connect(source, target, before + loop + after)
        for target in out.pop(state):
            into[target].discard(state)
    return out[first].get(last, _NOTHING)
