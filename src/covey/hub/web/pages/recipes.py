"""Pages that list, write and edit recipes."""

from covey.hub.api.routes import goals, recipes
from covey.hub.assets import search_index
from covey.hub.identity import orgs
from covey.hub.web.routing import (
    MAX_LIST_SIZE,
    PAGE_SIZE,
    PageContext,
    TemplateResult,
    register_page,
    use_template,
)
from covey.hubclient.pipelines import DEFAULT_RECIPE_STRATEGY
from covey.hubclient.runs import PlanPart

_MAX_GENE_OPTIONS = 200


@register_page("/swarm/recipes")
def show_recipes(context: PageContext) -> TemplateResult:
    limit = context.get_int_param("limit", PAGE_SIZE)
    recipe_views = context.call_route(recipes.list_recipes, limit=limit).recipes
    return use_template(
        "recipes",
        recipes=recipe_views,
        approval=context.call_route(goals.get_approval_level).strategy,
        more=MAX_LIST_SIZE if len(recipe_views) == limit < MAX_LIST_SIZE else None,
    )


@register_page("/swarm/recipes/new")
@register_page("/swarm/recipes/{recipe_id}")
def show_recipe_form(context: PageContext) -> TemplateResult:
    recipe_id = context.params.get("recipe_id")
    recipe = context.call_route(recipes.get_recipe, recipe_id=recipe_id) if recipe_id else None
    gene_options = (
        {gene.gene_asset_id: gene.summary for gene in recipe.genes if gene.summary} if recipe else {}
    )
    for gene in search_index.search_assets(context.tx, context.caller, "", "Gene", _MAX_GENE_OPTIONS):
        gene_options[gene.id] = gene.body["summary"]
    return use_template(
        "recipe_form",
        recipe=recipe,
        steps=recipe.steps if recipe else [PlanPart("", number=1)],
        strategy=recipe.strategy if recipe else DEFAULT_RECIPE_STRATEGY,
        uses_genes=bool(recipe.genes) if recipe else bool(gene_options) and "genes" in context.params,
        gene_options=gene_options.items(),
        has_org=bool(orgs.resolve_scope(context.caller)),
    )
