"""Lays out a dependency graph's items in columns from left to right, each after all of its dependencies."""

import graphlib
import itertools
import statistics
from collections.abc import Mapping

from msgspec import Struct

BOX_WIDTH, BOX_HEIGHT = 184, 76
_COLUMN_GAP, _ROW_GAP, _MARGIN = 40, 12, 20
_DUMMY_VERTEX_HEIGHT = 6
"""The height reserved in a column for an edge that crosses it."""

Dependencies = dict[str, set[str]]


class Box[Item](Struct):
    """An item and the position of its top left corner."""

    item: Item
    x: int
    y: int


class Edge[Item](Struct):
    """A dependency between two items, with its SVG path data."""

    source: Item
    target: Item
    path: str


class GraphLayout[Item](Struct):
    """The size, boxes and edges of a laid-out graph."""

    width: int
    height: int
    boxes: list[Box[Item]]
    edges: list[Edge[Item]]


def compute_layout[Item](items: Mapping[str, Item], dependencies: Dependencies) -> GraphLayout[Item]:
    """Lay out `items`, by id. `dependencies` has each id's dependencies among them, and no cycle."""
    dependencies, depth = _reduce_transitively(dependencies)
    columns: list[list[str]] = [[] for _ in range(max(depth.values(), default=0) + 1)]
    for vertex in items:
        columns[depth[vertex]].append(vertex)
    routes = [
        [source, *(f"{source} {n}" for n in range(depth[source] + 1, depth[target])), target]
        for target in items
        for source in sorted(dependencies[target])
    ]
    for route in routes:
        for column, dummy_vertex in enumerate(route[1:-1], depth[route[0]] + 1):
            if dummy_vertex not in depth:
                depth[dummy_vertex] = column
                columns[column].append(dummy_vertex)
        for before, after in itertools.pairwise(route):
            dependencies.setdefault(after, set()).add(before)
    center_y, height = _assign_y_positions(
        columns,
        dependencies,
        {vertex: BOX_HEIGHT if vertex in items else _DUMMY_VERTEX_HEIGHT for vertex in depth},
    )
    left_x = {vertex: _MARGIN + column * (BOX_WIDTH + _COLUMN_GAP) for vertex, column in depth.items()}
    return GraphLayout(
        len(columns) * (BOX_WIDTH + _COLUMN_GAP) - _COLUMN_GAP + 2 * _MARGIN,
        height,
        [
            Box(items[n], left_x[n], center_y[n] - BOX_HEIGHT // 2)
            for column in columns
            for n in column
            if n in items
        ],
        [
            Edge(items[r[0]], items[r[-1]], _format_svg_path([(left_x[n], center_y[n]) for n in r]))
            for r in routes
        ],
    )


def _reduce_transitively(dependencies: Dependencies) -> tuple[Dependencies, dict[str, int]]:
    """Return the transitive reduction of `dependencies`, and each item's column index."""
    ancestors: Dependencies = {}
    direct: Dependencies = {}
    depth: dict[str, int] = {}
    for vertex in graphlib.TopologicalSorter(dependencies).static_order():
        implied = set().union(*(ancestors[dependency] for dependency in dependencies[vertex]))
        direct[vertex], ancestors[vertex] = dependencies[vertex] - implied, dependencies[vertex] | implied
        depth[vertex] = max((depth[dependency] + 1 for dependency in dependencies[vertex]), default=0)
    return direct, depth


def _assign_y_positions(
    columns: list[list[str]], dependencies: Dependencies, heights: dict[str, int]
) -> tuple[dict[str, int], int]:
    """Return each vertex's vertical centre, and the total height.

    A vertex is as close to the mean of its dependencies as its column allows.
    """
    height = max(sum(heights[vertex] + _ROW_GAP for vertex in column) for column in columns) - _ROW_GAP
    center_y: dict[str, int] = {}

    def compute_ideal_y(vertex: str) -> float:
        return statistics.fmean([center_y[n] for n in dependencies[vertex]] or [_MARGIN + height / 2])

    for column in columns:
        column.sort(key=compute_ideal_y)
        remaining_height = sum(heights[vertex] + _ROW_GAP for vertex in column) - _ROW_GAP
        top = _MARGIN
        for vertex in column:
            ideal_top = round(compute_ideal_y(vertex) - heights[vertex] / 2)
            tied_vertices = [
                other
                for other in column[column.index(vertex) + 1 :]
                if compute_ideal_y(other) == compute_ideal_y(vertex)
            ]
            ideal_top -= sum(heights[other] + _ROW_GAP for other in tied_vertices) // 2
            top = max(top, min(ideal_top, _MARGIN + height - remaining_height))
            center_y[vertex] = top + heights[vertex] // 2
            top, remaining_height = (
                top + heights[vertex] + _ROW_GAP,
                remaining_height - heights[vertex] - _ROW_GAP,
            )
    return center_y, height + 2 * _MARGIN


def _format_svg_path(points: list[tuple[int, int]]) -> str:
    parts = [f"M{points[0][0] + BOX_WIDTH} {points[0][1]}"]
    for (_, from_y), (x, y) in itertools.pairwise(points):
        control_x = x - _COLUMN_GAP // 2
        parts.append(f"H{x - _COLUMN_GAP}C{control_x} {from_y} {control_x} {y} {x} {y}")
    return "".join(parts)
