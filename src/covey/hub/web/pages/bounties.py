"""The bounty list and bounty detail pages."""

import sqlalchemy as sa

from covey.hub.api import run_views
from covey.hub.api.routes import tasks
from covey.hub.db.tables import HUB_WIDE, runs
from covey.hub.identity import registration
from covey.hub.runs import bounties, permissions
from covey.hub.web import pagination, timeline, waiting
from covey.hub.web.pages.orgs import list_scope_options
from covey.hub.web.routing import MAX_LIST_SIZE, PageContext, TemplateResult, register_page, use_template


@register_page("/bounties")
def show_bounties(context: PageContext) -> TemplateResult:
    caller, columns = context.caller, runs.c
    is_own = columns.user_id == caller.user.id
    filters = {
        "all": sa.true(),
        "active": columns.status == "running",
        "answered": columns.status == "awaiting_acceptance",
        "mine": is_own,
    }
    filter_name = context.get_choice_param("show", [*filters, "waiting"])
    if filter_name == "waiting":
        waiting_ids = [run.id for run in waiting.list_waiting_runs(context.tx, caller.user.id, MAX_LIST_SIZE)]
        filters[filter_name] = columns.id.in_(waiting_ids)
    is_visible = sa.or_(
        is_own,
        columns.org_id.in_(caller.roles),
        ~columns.is_private | (columns.bounty > 0)
        if caller.is_admin
        else ~columns.is_private & (columns.org_id == HUB_WIDE),
    )
    page_runs, next_cursor = pagination.slice_page(
        pagination.fetch_page_rows(context, runs, run_views.IS_LISTED_RUN, is_visible, filters[filter_name])
    )
    context.watched_streams.update(run.id for run in page_runs if run.status == "running")
    return use_template(
        "bounties",
        rows=context.join_root_tasks(page_runs),
        filter_name=filter_name,
        next_cursor=next_cursor,
        scopes=list_scope_options(context),
    )


@register_page("/bounties/{task_id}")
def show_bounty(context: PageContext) -> TemplateResult:
    tx, caller = context.tx, context.caller
    swarm = context.call_route(tasks.get_swarm_progress, task_id=context.params["task_id"])
    run_row = runs.require_row(tx, swarm.parent.id)
    context.watched_streams.add(run_row.id)
    # It has no results for a caller who may not read them, and the page shows an outsider only its steps.
    run = run_views.build_run_view(tx, caller, run_row)
    owned_nodes = registration.list_owned_nodes(tx, caller.user.id, "name created_at", MAX_LIST_SIZE)
    return use_template(
        "bounty",
        swarm=swarm,
        run_row=run_row,
        run=run,
        steps=timeline.list_steps(run) if swarm.subtasks else [],
        is_participant=permissions.is_participant(tx, caller, run_row),
        is_owner=permissions.is_owner(caller, run_row),
        cancellation=bounties.preview_cancellation(tx, caller, run_row),
        openings=[(task.id, task.title) for task in (swarm.parent, *swarm.subtasks) if task.phase == "open"],
        agents=[
            (node.id, node.name or node.id) for node in owned_nodes if registration.is_available(tx, node)
        ],
    )
