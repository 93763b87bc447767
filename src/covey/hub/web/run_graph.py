"""The dependency graph of a run's steps."""

import itertools
from collections.abc import Sequence

from covey.hubclient.runs import Step
from covey.web.graph_layout import Dependencies, GraphLayout, compute_layout


def lay_out_steps(steps: Sequence[Step], *, has_parallel_reviews: bool) -> GraphLayout[Step]:
    return compute_layout(
        {step.task_id: step for step in steps}, _collect_dependencies(steps, has_parallel_reviews)
    )


def _collect_dependencies(steps: Sequence[Step], has_parallel_reviews: bool) -> Dependencies:
    """Return the dependencies of `steps`, with the implicit ones.

    Every step depends on the planner, and each review on the previous review unless they run in parallel.
    """
    task_ids = {step.task_id for step in steps}
    dependencies = {step.task_id: task_ids.intersection(step.depends_on) for step in steps}
    planners = {step.task_id for step in steps if step.role == "planner" and not step.depends_on}
    for vertex in task_ids - planners:
        dependencies[vertex] |= planners
    reviews = [step.task_id for step in steps if step.role == "reviewer" and step.depends_on]
    for earlier, later in itertools.pairwise([] if has_parallel_reviews else reviews):
        dependencies[later].add(earlier)
    return dependencies
