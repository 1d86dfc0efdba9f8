"""Follows error along the run: who made each tensor, and how far it had drifted by then.

Dumps do not record the data flow, so a tensor is traced to the latest output that looks the same.
"""

import re
from functools import cached_property
from typing import NamedTuple

from .evidence import GOLDEN, TARGET, Evidence, Node, Row
from .rounding import COARSEST, LOST, MANY, Level, highest

_NUMBER = re.compile(r"(\d+)_[^/]*$")


class Origin(NamedTuple):
    node: int
    level: Level
    detour: int | None = None
    """The first operator on its way here that the other dump lacks."""
    is_stale: bool = False
    """Whether it is a cache, whose unused parts may hold anything."""


class Flow:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._origins: list[dict[int | None, Origin]] = [{}, {}]
        self.eps = max((row.eps for row in evidence.rows if row.eps <= COARSEST), default=0)
        """Of the coarsest type that either run computes in."""
        self.highest = Level()
        """The largest error so far, of tensors that have many elements."""
        self.latest = Level()
        self._counts: dict[int | None, int] = {}
        self.is_partial = bool(evidence.nodes and evidence.nodes[evidence.order[0]].step)
        """Whether operators or steps that came before are not in the dumps."""

    @property
    def background(self) -> Level:
        """What a tensor of unknown origin may have."""
        return highest([self.highest, self.latest])

    def origin(self, row: Row, side: int) -> Origin | None:
        return self._origins[side].get(row.looks[side])

    @cached_property
    def _made(self) -> set[int | None]:
        operators = (node for node in self._evidence.nodes if node.kind == "operator")
        return {
            x for node in operators for at in node.outputs for x in self._evidence.rows[at].looks
        }

    def is_made_later(self, row: Row) -> bool:
        """A fused operator may make a scope's output after the scope has ended."""
        return any(look is not None and look in self._made for look in row.looks)

    def carried(self, row: Row) -> Level:
        """Its own error, or else that of what it was made from."""
        if row.is_compared:
            return Level.of(row)
        origin = self.origin(row, TARGET) or self.origin(row, GOLDEN)
        return origin.level if origin else Level()

    def enter(self, index: int) -> None:
        """Notes a gap in the ids of this node and the scopes around it."""
        at: int | None = index
        while at is not None and not self.is_partial:
            node = self._evidence.nodes[at]
            if (
                node.parent is not None
                and not node.is_torch
                and (found := _NUMBER.search(node.path))
            ):
                self.is_partial = int(found[1]) > self._counts.get(node.parent, -1) + 1
                self._counts[node.parent] = int(found[1])
            at = node.parent

    def leave(self, index: int, node: Node, before: Level, stale_sizes: set[int]) -> None:
        """Notes what an operator has made of inputs with the error `before`."""
        rows, levels = self._evidence.rows, []
        detour = None
        if not node.is_paired:
            side = node.sides.index(True)
            earlier = (self.origin(rows[at], side) for at in node.inputs)
            detour = next((x.detour for x in earlier if x and x.detour is not None), None)
            is_extra = any(rows[at].state == "unpaired" for at in node.outputs)
            if (
                detour is None
                and is_extra
                and not (self._is_cast(node) or self._evidence.passes_on(node))
            ):
                detour = index
        late = [at for at in node.inputs if rows[at].is_late]
        for row in (rows[at] for at in (*late, *node.outputs)):
            is_stale = row.size in stale_sizes
            level = Level.of(row) if row.is_compared and not is_stale else before
            for side, look in enumerate(row.looks):
                if look is not None:
                    self._origins[side][look] = Origin(index, level, detour, is_stale)
            if row.is_compared and not is_stale:
                levels.append(level)
                self.note(row)
        if levels:
            self.latest = highest(levels)

    def _is_cast(self, node: Node) -> bool:
        rows = self._evidence.rows
        if len(node.inputs) != 1 or len(node.outputs) != 1:
            return False
        given, made = rows[node.inputs.start], rows[node.outputs.start]
        return given.size == made.size and 0 != given.eps != made.eps != 0

    def note(self, row: Row) -> None:
        level = Level.of(row)
        if row.eps and (row.size >= MANY or level == LOST):
            # Absolute error says nothing of other tensors.
            self.highest = Level(max(self.highest[0], level[0]), max(self.highest[1], level[1]))
