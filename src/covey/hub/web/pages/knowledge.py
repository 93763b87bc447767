"""Pages for the swarm's memory."""

from covey.hub.api.routes import memory
from covey.hub.web.routing import (
    PAGE_SIZE,
    PageContext,
    TemplateResult,
    register_page,
    use_template,
)


@register_page("/memory")
def show_memory(context: PageContext) -> TemplateResult:
    query, kind = context.params.get("q", ""), context.params.get("kind") or None
    search_result = context.call_route(memory.search_memory, q=query, kind=kind, limit=PAGE_SIZE)
    sources = context.find_visible_tasks(row.source_id for row in search_result.results)
    return use_template("memory", search_result=search_result, sources=sources, q=query, kind=kind)


@register_page("/memory/{entity_id}")
def show_entity(context: PageContext) -> TemplateResult:
    return use_template(
        "entity", entity_view=context.call_route(memory.get_entity, entity_id=context.params["entity_id"])
    )
