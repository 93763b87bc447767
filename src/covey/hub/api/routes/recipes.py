"""Routes for recipes: saved plans, written as steps or as a list of Genes."""

import statistics
from typing import Any

from msgspec.structs import replace

from covey.hub.api.routing import Access, route
from covey.hub.assets import search_index
from covey.hub.conversions import generate_id
from covey.hub.db.tables import Asset, Recipe, recipes, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, build_field_error, build_not_found_error, build_validation_error
from covey.hub.identity import orgs
from covey.hub.identity.authentication import Caller
from covey.hub.modes import schemas, steps
from covey.hub.modes.registry import list_strategies
from covey.hub.runs import approval, bounties, engine, permissions
from covey.hubclient import pipelines as api
from covey.hubclient.fields import Page, Status
from covey.hubclient.prompts import format_value
from covey.hubclient.runs import PlanPart, Submitted
from covey.hubclient.tasks import NewBounty

_STRATEGIES = [mode.name for mode in list_strategies() if mode.accepts_plan]


@route("POST /a2a/recipe", Access.MEMBER, operation_id="recipe_create")
def create_recipe(tx: Transaction, caller: Caller, request: api.NewRecipe) -> api.RecipeView:
    """Save written steps, an ordered list of promoted Genes, or the plan of a run."""
    if request.task_id:
        request = _copy_run_plan(tx, caller, request, request.task_id)
    org_id = orgs.resolve_scope(caller, request.org_id)
    recipe = Recipe(generate_id("recipe"), org_id, "", [], tx.now, user_id=caller.user.id)
    recipe.is_private = not (org_id or request.genes)
    recipe = replace(recipe, **_validate_content(tx, caller, recipe, request))
    recipes.insert_rows(tx, recipe)
    return _build_recipe_view(tx, caller, recipe)


@route("GET /a2a/recipe/list", Access.MEMBER, operation_id="recipe_list")
def list_recipes(tx: Transaction, caller: Caller, request: Page) -> api.Recipes:
    """The most used first."""
    is_visible = recipes.c.org_id.in_(caller.scopes) & (
        ~recipes.c.is_private | (recipes.c.user_id == caller.user.id)
    )
    rows = recipes.find_rows(tx, is_visible, order="-runs -created_at", limit=request.limit)
    return api.Recipes([_build_recipe_view(tx, caller, row) for row in rows])


@route("GET /a2a/recipe/{recipe_id}", Access.MEMBER, operation_id="recipe_detail")
def get_recipe(tx: Transaction, caller: Caller, request: api.RecipeRef) -> api.RecipeView:
    """One recipe."""
    return _build_recipe_view(tx, caller, _find_recipe(tx, caller, request.recipe_id, lock=False))


@route("PUT /a2a/recipe/{recipe_id}", Access.USER, operation_id="recipe_update")
def update_recipe(tx: Transaction, caller: Caller, request: api.RecipeChange) -> api.RecipeView:
    """Replace its title and its steps or Genes. Runs that have started keep the old ones."""
    recipe = _lock_editable_recipe(tx, caller, request.recipe_id)
    recipes.update_row(tx, recipe, **_validate_content(tx, caller, recipe, request))
    return _build_recipe_view(tx, caller, recipe)


@route("DELETE /a2a/recipe/{recipe_id}", Access.USER, operation_id="recipe_delete")
def delete_recipe(tx: Transaction, caller: Caller, request: api.RecipeRef) -> Status:
    """Delete it, as its author or an admin."""
    recipes.delete_rows(tx, recipes.c.id == _lock_editable_recipe(tx, caller, request.recipe_id).id)
    return Status("deleted")


@route("POST /a2a/recipe/{recipe_id}/run", Access.MEMBER, operation_id="recipe_run", allows_large_body=True)
def run_recipe(tx: Transaction, caller: Caller, request: api.RecipeRun) -> Submitted:
    """Start a goal that applies its steps, or a step for each Gene, to `body`."""
    recipe = _find_recipe(tx, caller, request.recipe_id, lock=True)
    gene_steps = [_build_step(_find_promoted_gene(tx, caller, gene)) for gene in recipe.genes]
    bounty = NewBounty(
        title=recipe.title,
        body=request.body,
        amount=request.amount,
        strategy=recipe.strategy,
        org_id=recipe.org_id or request.org_id,
    )
    run = bounties.start_run(
        tx,
        caller,
        bounty,
        attachments=request.attachments,
        origin="goal",
        approval=approval.get_approval(tx, caller.user).strategy,
        plan=schemas.number_parts(recipe.steps or gene_steps),
    )
    recipes.update_row(tx, recipe, runs=recipe.runs + 1)
    return Submitted(run.id, run.mode, run.terms.reason)


@route("POST /a2a/recipe/{recipe_id}/rate", Access.MEMBER, operation_id="recipe_rate")
def rate_recipe(tx: Transaction, caller: Caller, request: api.Rating) -> api.RecipeView:
    """Rate it from 1 to 5. Each user's latest rating counts."""
    recipe = _find_recipe(tx, caller, request.recipe_id, lock=True)
    recipes.update_row(tx, recipe, ratings=recipe.ratings | {caller.user.id: request.rating})
    return _build_recipe_view(tx, caller, recipe)


def _find_promoted_gene(tx: Transaction, caller: Caller, gene: api.RecipeGene) -> Asset:
    asset = search_index.find_visible_asset(tx, caller, gene.gene_asset_id)
    if not (asset and asset.type == "Gene" and asset.status == "promoted"):
        raise build_not_found_error("gene", gene.gene_asset_id)
    return asset


def _build_step(gene: Asset) -> PlanPart:
    summary, strategy = gene.body["summary"], gene.body.get("strategy")
    body = f"{summary}\n{format_value(strategy)}" if strategy else summary
    return PlanPart(summary[:200], body[:200_000], gene.trigger_text[:4000], role=gene.body["category"])


def _copy_run_plan(tx: Transaction, caller: Caller, request: api.NewRecipe, task_id: str) -> api.NewRecipe:
    """Return `request` with the plan of the run `task_id`. A run that has no plan becomes one step."""
    run, _ = permissions.find_task(tx, caller, task_id)
    permissions.require_owner(caller, run)
    if request.steps or request.genes:
        raise build_validation_error("task_id cannot be combined with steps or genes.")
    root, plan = tasks.require_row(tx, run.id), engine.get_mode_report(run).plan
    return replace(
        request,
        steps=plan or [PlanPart(root.title, root.brief)],
        strategy=request.strategy or (run.mode if plan and run.mode in _STRATEGIES else None),
        org_id=request.org_id or run.org_id or orgs.PUBLIC,
    )


def _validate_content(
    tx: Transaction, caller: Caller, recipe: Recipe, content: api.RecipeContent
) -> dict[str, Any]:
    """Return the columns of `recipe` that `content` sets."""
    if bool(content.steps) == bool(content.genes):
        raise build_validation_error("A recipe needs exactly one of steps and genes.", "Add a step.")
    if (strategy := content.strategy or recipe.strategy) not in _STRATEGIES:
        raise build_field_error(
            "strategy", f"The mode {strategy!r} takes no plan.", f"Use: {', '.join(_STRATEGIES)}."
        )
    genes = sorted(content.genes, key=lambda gene: gene.position)
    if any(_find_promoted_gene(tx, caller, gene).org_id not in ("", recipe.org_id) for gene in genes):
        raise build_validation_error(
            "A Gene belongs to a different organisation than the recipe.", "Send the Gene's org_id."
        )
    # Only its author can hide it, because it would be hidden from any other editor too.
    keeps_privacy = content.is_private is None or recipe.user_id != caller.user.id
    return {
        "title": content.title.strip(),
        "genes": genes,
        "steps": steps.require_valid_plan(content.steps, len(content.steps)),
        "strategy": strategy,
        "is_private": recipe.is_private if keeps_privacy else content.is_private,
    }


def _find_recipe(tx: Transaction, caller: Caller, recipe_id: str, *, lock: bool) -> Recipe:
    recipe = recipes.get_row(tx, recipe_id, lock=lock)
    if not (recipe and recipe.org_id in caller.scopes) or (
        recipe.is_private and recipe.user_id != caller.user.id
    ):
        raise build_not_found_error("recipe", recipe_id)
    return recipe


def _lock_editable_recipe(tx: Transaction, caller: Caller, recipe_id: str) -> Recipe:
    recipe = _find_recipe(tx, caller, recipe_id, lock=True)
    if not _can_edit(caller, recipe):
        message = "Only its author or an admin can change this recipe."
        raise ApiError(403, "not_owner", message, "Write a recipe of your own.")
    return recipe


def _can_edit(caller: Caller, recipe: Recipe) -> bool:
    role = caller.roles.get(recipe.org_id)
    is_admin = role in ("admin", "owner") if recipe.org_id else caller.is_admin
    return caller.is_user and (is_admin or recipe.user_id == caller.user.id)


def _build_recipe_view(tx: Transaction, caller: Caller, row: Recipe) -> api.RecipeView:
    rating = round(statistics.fmean(row.ratings.values()), 2) if row.ratings else None
    assets = [search_index.find_visible_asset(tx, caller, gene.gene_asset_id) for gene in row.genes]
    genes = [
        api.GeneView(
            gene.gene_asset_id,
            gene.position,
            asset.body["summary"] if asset and asset.status == "promoted" else None,
        )
        for gene, asset in zip(row.genes, assets, strict=True)
    ]
    return api.RecipeView(
        row.id,
        row.title,
        genes,
        len(genes),
        row.runs,
        rating,
        len(row.ratings),
        steps=row.steps,
        strategy=row.strategy,
        is_private=row.is_private,
        can_edit=_can_edit(caller, row),
    )
