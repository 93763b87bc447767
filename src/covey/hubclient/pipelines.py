"""Pipelines, their templates, and recipes."""

from typing import Annotated

from msgspec import Meta, Struct

from covey.hubclient.fields import Credits, Description, Id, Json, Keywords, Name, Title, with_example
from covey.hubclient.files import Attachments
from covey.hubclient.runs import Plan, PlanPart
from covey.hubclient.tasks import Outcome

DEFAULT_RECIPE_STRATEGY = "pipeline"


class StepSpec(Struct):
    role: Name
    position: int | None = None
    capabilities: Keywords = ""
    description: Description = ""


class NewPipeline(Struct):
    name: Title
    description: Description = ""
    steps: Annotated[list[StepSpec], with_example([{"role": "research"}, {"role": "review"}])] = []
    input_data: Json = None
    is_template: bool = False
    template_id: Id | None = None
    amount: Credits = 0
    org_id: Id | None = None


class PipelineRef(Struct):
    pipeline_id: Id


class Advance(Outcome):
    pipeline_id: Id
    output_data: Json = None


class StepView(Struct):
    position: int
    role: str
    capabilities: list[str]
    status: str = "pending"
    task_id: str | None = None
    node_id: str | None = None
    input_data: Json = None
    output_data: Json = None


class PipelineView(Struct):
    pipeline_id: str
    name: str
    status: str
    current_step: int | None
    steps: list[StepView]
    description: str = ""
    """With the input that it was given."""


class Templates(Struct):
    templates: list[PipelineView]


class RecipeGene(Struct):
    gene_asset_id: Id
    position: int = 0


class GeneView(Struct):
    gene_asset_id: str
    position: int
    summary: str | None
    """None once it has been revoked."""


class _RecipeHeader(Struct):
    title: Title
    genes: Annotated[list[RecipeGene], Meta(max_length=10)] = []


class RecipeContent(_RecipeHeader, kw_only=True):
    """Give one of `steps` and `genes`."""

    steps: Annotated[Plan, with_example([{"title": "<title>", "body": "<text>"}])] = []
    strategy: Name | None = None
    """A mode that takes a plan. A new recipe is a `pipeline` by default."""
    is_private: bool | None = None
    """Whether only its author can see it. By default a new one is, if it has steps and no organisation."""


class NewRecipe(RecipeContent):
    org_id: Id | None = None
    task_id: Id | None = None
    """A run of yours whose plan and mode to save, instead of `steps` or `genes`."""


class RecipeChange(RecipeContent, kw_only=True):
    recipe_id: Id


class RecipeRef(Struct):
    recipe_id: Id


class RecipeRun(Struct):
    recipe_id: Id
    body: Description = ""
    amount: Credits = 0
    org_id: Id | None = None
    attachments: Attachments = []


class Rating(Struct):
    recipe_id: Id
    rating: Annotated[int, Meta(ge=1, le=5)]


class RecipeView(Struct):
    recipe_id: str
    title: str
    genes: list[GeneView]
    gene_count: int
    run_count: int
    rating: float | None
    rating_count: int
    steps: list[PlanPart] = []
    strategy: str = DEFAULT_RECIPE_STRATEGY
    is_private: bool = False
    can_edit: bool = False


class Recipes(Struct):
    recipes: list[RecipeView]
