"""Routes for pipelines and pipeline templates."""

from covey.hub.api.routing import Access, route
from covey.hub.assets.bundles import get_asset_content
from covey.hub.conversions import generate_id, parse_keywords
from covey.hub.db.tables import Run, Template, submissions, tasks, templates
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, build_not_found_error
from covey.hub.identity import orgs, reputation
from covey.hub.identity.authentication import Caller
from covey.hub.modes import pipeline, schemas
from covey.hub.modes.base import make_task_id
from covey.hub.runs import bounties, eligibility, engine, permissions, task_actions
from covey.hubclient import pipelines as api
from covey.hubclient.fields import Page
from covey.hubclient.prompts import format_value
from covey.hubclient.runs import PlanPart
from covey.hubclient.tasks import NewBounty

_STEP_STATUS = {"new": "pending", "open": "active", "claimed": "active", "needs_input": "active"}


@route("POST /a2a/pipeline/create", Access.MEMBER, operation_id="pipeline_create")
def create_pipeline(tx: Transaction, caller: Caller, request: api.NewPipeline) -> api.PipelineView:
    """Start a pipeline from `steps` or a template or, with `is_template`, save one."""
    if not caller.is_user:
        reputation.require_level(tx, caller.node, 3)
    source_template = templates.get_row(tx, request.template_id) if request.template_id else None
    if request.template_id and not (source_template and source_template.org_id in caller.scopes):
        raise build_not_found_error("template", request.template_id)
    plan = source_template.plan if source_template and not request.steps else _build_plan(request.steps)
    body = request.description or (source_template.description if source_template else "")
    if request.is_template:
        template = Template(
            generate_id("template"),
            orgs.resolve_scope(caller, request.org_id),
            request.name,
            body,
            plan,
            tx.now,
        )
        templates.insert_rows(tx, template)
        return _build_template_view(template)
    if request.input_data is not None:
        body = f"{body}\n\nInput:\n{format_value(request.input_data)}".strip()
    bounty = NewBounty(
        title=request.name,
        body=body,
        amount=request.amount,
        strategy=pipeline.MODE.name,
        org_id=request.org_id,
    )
    approval_level = "paranoid" if request.amount else "autonomous"
    return _build_pipeline_view(
        tx, caller, bounties.start_run(tx, caller, bounty, origin="node", approval=approval_level, plan=plan)
    )


@route(
    "POST /a2a/pipeline/{pipeline_id}/advance",
    Access.NODE,
    operation_id="pipeline_advance",
    allows_large_body=True,
)
def advance_pipeline(tx: Transaction, caller: Caller, request: api.Advance) -> api.PipelineView:
    """Finish the current step. The next gets its `output_data` or, without that, its asset."""
    run = permissions.lock_run_for_worker(tx, caller, request.pipeline_id, pipeline.MODE)
    if run.status != "running":
        raise ApiError(409, "pipeline_completed", "The pipeline has ended.", "Claim a task of another run.")
    role = caller.roles.get(run.org_id)
    for task in tasks.find_rows(tx, run_id=run.id, role="step"):
        is_offered = task.state == "open" and not eligibility.get_eligibility_error(caller.node, role, task)
        if is_offered or (task.state == "claimed" and task.claimed_by == caller.node_id):
            if request.output_data is not None:
                request.result, request.asset_id, request.result_asset_id = request.output_data, None, None
            claim = task_actions.claim_task(tx, caller, task.id, as_worker=False)
            task_actions.complete_assignment(tx, caller, claim, request)
            return _build_pipeline_view(tx, caller, claim[0])
    raise ApiError(
        403, "not_step_assignee", "The current step is assigned to another node.", "Wait for your step."
    )


@route("GET /a2a/pipeline/templates", Access.MEMBER, operation_id="pipeline_templates")
def list_pipeline_templates(tx: Transaction, caller: Caller, request: Page) -> api.Templates:
    """Saved pipelines, newest first."""
    rows = templates.find_rows(
        tx, templates.c.org_id.in_(caller.scopes), order="-created_at", limit=request.limit
    )
    return api.Templates([_build_template_view(row) for row in rows])


@route("GET /a2a/pipeline/{pipeline_id}", Access.MEMBER, operation_id="pipeline_detail")
def get_pipeline(tx: Transaction, caller: Caller, request: api.PipelineRef) -> api.PipelineView:
    """Its steps, with the inputs and outputs that you may read."""
    template = templates.get_row(tx, request.pipeline_id)
    if template and template.org_id in caller.scopes:
        return _build_template_view(template)
    return _build_pipeline_view(
        tx, caller, permissions.find_run(tx, caller, request.pipeline_id, pipeline.MODE)
    )


def _build_plan(specs: list[api.StepSpec]) -> list[PlanPart]:
    specs_by_position = {
        index if step.position is None else step.position: step for index, step in enumerate(specs)
    }
    if (
        not 2 <= len(specs) <= 10
        or len(specs_by_position) < len(specs)
        or not all(step.role.strip() for step in specs)
    ):
        hint = "Send 2 to 10 steps, each with a role and a unique position."
        raise ApiError(400, "invalid_steps", "steps has an invalid length, role or position.", hint)
    ordered = (specs_by_position[position] for position in sorted(specs_by_position))
    return schemas.number_parts(
        [PlanPart(spec.role, spec.description, spec.capabilities, role=spec.role) for spec in ordered]
    )


def _build_step_views(plan: list[PlanPart]) -> list[api.StepView]:
    return [
        api.StepView(position, part.role, parse_keywords(part.signals)) for position, part in enumerate(plan)
    ]


def _build_template_view(row: Template) -> api.PipelineView:
    return api.PipelineView(row.id, row.name, "template", None, _build_step_views(row.plan))


def _build_pipeline_view(tx: Transaction, caller: Caller, run: Run) -> api.PipelineView:
    tasks_by_id = {task.id: task for task in tasks.find_rows(tx, run_id=run.id)}
    if not any(caller.node_id and task.preferred == caller.node_id for task in tasks_by_id.values()):
        permissions.require_participant(tx, caller, run)
    steps = _build_step_views(engine.get_mode_report(run).plan)
    for step in steps:
        if task := tasks_by_id.get(make_task_id(run.id, pipeline.make_step_key(step.position))):
            step.status, step.task_id = _STEP_STATUS.get(task.state, task.state), task.id
            step.node_id = task.claimed_by or task.preferred
            if task.inputs and (
                permissions.can_read_all_results(caller, run)
                or (caller.node_id and step.node_id == caller.node_id)
            ):
                step.input_data = get_asset_content(submissions.require_row(tx, task.inputs[0]).asset)
            for row in submissions.find_rows(tx, task_id=task.id, order="-created_at", limit=1):
                step.output_data = (
                    get_asset_content(row.asset) if permissions.can_read_submission(tx, caller, row) else None
                )
    current_position = next((step.position for step in steps if step.status == "active"), None)
    status = "completed" if run.answer_id else run.status
    return api.PipelineView(
        run.id, tasks_by_id[run.id].title, status, current_position, steps, tasks_by_id[run.id].brief
    )
