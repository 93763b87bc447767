"""Splits work into its connected dependency graphs, and lays out each."""

import graphlib
from collections import defaultdict
from collections.abc import Iterator, Mapping

from covey.operations.work import WorkItem
from covey.web.graph_layout import Dependencies, GraphLayout, compute_layout


def lay_out_work(items: Mapping[str, WorkItem]) -> tuple[list[GraphLayout[WorkItem]], list[WorkItem]]:
    """Return a layout for each connected part of `items`, by id, and the items that have no edge."""
    dependencies = {task_id: items.keys() & item.deps for task_id, item in items.items()}
    for task_id, item in items.items():
        # A run ends after its steps, and a replacement continues what it replaces.
        for successor_id in items.keys() & [item.run_id, *item.replaced_by]:
            dependencies[successor_id].add(task_id)
    _break_cycles(dependencies)
    layouts, independent_items = [], list[WorkItem]()
    for component in _iter_components(dependencies):
        members = {task_id: item for task_id, item in items.items() if task_id in component}
        if len(members) == 1:
            independent_items += members.values()
        else:
            members = dict(sorted(members.items(), key=lambda pair: (pair[1].created_at, pair[0])))
            layouts.append(compute_layout(members, {task_id: dependencies[task_id] for task_id in members}))
    return sorted(layouts, key=lambda layout: -len(layout.boxes)), independent_items


def _break_cycles(dependencies: Dependencies) -> None:
    """Edits on two machines can form a cycle that neither would accept alone."""
    while True:
        try:
            return graphlib.TopologicalSorter(dependencies).prepare()
        except graphlib.CycleError as error:
            dependency, dependent, *_ = error.args[1]
            dependencies[dependent].remove(dependency)


def _iter_components(dependencies: Dependencies) -> Iterator[set[str]]:
    neighbours = defaultdict[str, set[str]](set)
    for task_id, dependency_ids in dependencies.items():
        neighbours[task_id] |= dependency_ids
        for dependency_id in dependency_ids:
            neighbours[dependency_id].add(task_id)
    visited: set[str] = set()
    for task_id in (each for each in dependencies if each not in visited):
        component, frontier = set[str](), {task_id}
        while frontier:
            component |= frontier
            frontier = {each for vertex in frontier for each in neighbours[vertex]} - component
        visited |= component
        yield component
