"""Routes for the hub's health, statistics and API description."""

import functools
from typing import Any

from covey.hub.api import openapi
from covey.hub.api.routing import Access, RequestContext, Route, route
from covey.hub.db import counters
from covey.hub.db.tables import nodes, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.identity import registration, tiers
from covey.hubclient.fields import Nothing, Status
from covey.hubclient.nodes import ModelQuery, ModelTiers, Stats, TierRow

HEALTHY_STATUS = Status("ok")


@route("GET /health", Access.OPEN, operation_id="health")
def get_health(tx: Transaction, context: RequestContext, request: Nothing) -> Status:
    """Whether this process is up. `/ready` says whether it can serve."""
    return HEALTHY_STATUS


@route("GET /openapi.json", Access.OPEN, operation_id="api_description")
def get_openapi_document(tx: Transaction, context: RequestContext, request: Nothing) -> dict[str, Any]:
    """This description."""
    return _build_openapi_document(*context.routes.values())


@route("GET /a2a/stats", Access.PROFILE, operation_id="stats")
def get_stats(tx: Transaction, context: RequestContext, request: Nothing) -> Stats:
    """Counts of nodes, assets and tasks."""
    return Stats(
        nodes=nodes.count_rows(tx, registration.IS_ADOPTED),
        online_nodes=nodes.count_rows(tx, registration.build_availability_condition(tx)),
        assets=counters.sum_counter(tx, "published"),
        open_tasks=tasks.count_rows(tx, tasks.c.state == "open"),
        completed_tasks=counters.sum_counter(tx, "completed"),
    )


@route("GET /a2a/policy/model-tiers", Access.PROFILE, operation_id="model_tiers")
def list_model_tiers(tx: Transaction, context: RequestContext, request: ModelQuery) -> ModelTiers:
    """The tiers, and the tier of `model`."""
    rows = [TierRow(tier, label, examples) for tier, (label, examples) in enumerate(tiers.TIERS.items())]
    return ModelTiers(rows, request.model, tiers.get_model_tier(request.model) if request.model else None)


@functools.cache
def _build_openapi_document(*routes: Route) -> dict[str, Any]:
    return openapi.build_document(routes)
