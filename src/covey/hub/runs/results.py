"""Converts a worker's result to an asset, and validates it against its task."""

import itertools
from collections.abc import Sized
from typing import cast

import sqlalchemy as sa
from jsonschema import Draft202012Validator, ValidationError
from msgspec import Struct, to_builtins

from covey.hub.assets import bundles, search_index
from covey.hub.conversions import encode_json, generate_id
from covey.hub.db.statements import PreparedQuery
from covey.hub.db.tables import Submission, Task, submissions, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, build_not_found_error, build_validation_error
from covey.hub.identity.authentication import Caller
from covey.hub.modes import schemas
from covey.hub.runs import permissions, repositories
from covey.hubclient.assets import compute_asset_id
from covey.hubclient.fields import MAX_RESULT_BYTES, Json
from covey.hubclient.tasks import Outcome, Rule
from covey.protocol.delivery import GitState
from covey.protocol.embedded_json import extract_json

_MAX_SCHEMA_ERRORS = 10
_MAX_COPIED_BYTES = 3 * MAX_RESULT_BYTES
_SUBMISSION_METADATA_QUERY = PreparedQuery(
    sa.select(*(sa.literal_column("'{}'") if column.name == "asset" else column for column in submissions.c))
    .where(submissions.c.asset_id == sa.bindparam("name"))
    .limit(20)
)


class Result(Struct, frozen=True):
    """A result as an asset. `gdi` is set only if the asset is published."""

    asset: dict[str, Json]
    gdi: float | None = None

    @property
    def asset_id(self) -> str:
        return str(self.asset["asset_id"])


def resolve_result(tx: Transaction, caller: Caller, task: Task, outcome: Outcome) -> Result:
    """Return the result in `outcome`, which is either inline or a reference to an asset."""
    referenced_id = outcome.asset_id or outcome.result_asset_id
    if (referenced_id is None) == (outcome.result is None):
        raise build_validation_error(
            "Exactly one of result and asset_id is required.",
            "Send either `result` or a published asset's id.",
        )
    repositories.validate_commit(task, outcome)
    if referenced_id is None:
        return build_inline_result(caller.node.id, task, outcome.result, outcome.git)
    return _copy_asset(tx, caller, referenced_id)


def _copy_asset(tx: Transaction, caller: Caller, referenced_id: str) -> Result:
    """Load a referenced asset, within a per-request byte limit. The request size limit does not bound this,
    since an id is short.
    """
    copied_bytes = tx.cache.get(_copy_asset, 0)
    if copied_bytes >= _MAX_COPIED_BYTES:
        message = f"The assets that this request references exceed {_MAX_COPIED_BYTES // 2**20} MiB."
        raise ApiError(413, "batch_too_large", message, "Send this result in another request.")
    published = search_index.find_visible_asset(tx, caller, referenced_id)
    result = (
        Result(published.body, published.gdi)
        if published
        else Result(find_submission(tx, caller, referenced_id).asset)
    )
    tx.cache[_copy_asset] = copied_bytes + len(encode_json(result.asset))
    return result


def find_submission(tx: Transaction, caller: Caller, referenced_id: str) -> Submission:
    """Return a submission of the asset that `caller` may read, or raise a 404."""
    for submission in submissions.select_rows(tx, _SUBMISSION_METADATA_QUERY, {"name": referenced_id}):
        if permissions.can_read_submission(tx, caller, submission):
            return submissions.require_row(tx, submission.id)
    raise build_not_found_error("asset", referenced_id)


def decode_result(task: Task, asset: dict[str, Json]) -> Json:
    """Return the content of `asset` as the mode expects it. A Capsule can hold JSON only as text."""
    content = bundles.get_asset_content(asset)
    schema = task.result_schema
    if not (schema and schema.get("type") != "string" and isinstance(content, str)):
        return content
    try:
        parsed = extract_json(content)
    except ValueError:
        parsed = content
    if schema.get("required") == ["answer"] and not (isinstance(parsed, dict) and "answer" in parsed):
        # If the schema requires only `answer`, accept plain text as the answer.
        return {"answer": content.strip()}
    return parsed


def build_submission(tx: Transaction, task: Task, node_id: str, result: Result) -> Submission:
    return Submission(
        generate_id("submission"), task.id, task.run_id, node_id, result.asset_id, tx.now, result.asset
    )


def get_schema_errors(schema: Json, instance: Json) -> list[str]:
    errors = itertools.islice(Draft202012Validator(schema).iter_errors(instance), _MAX_SCHEMA_ERRORS)
    return list(map(_format_schema_error, errors)) or schemas.get_semantic_errors(schema, instance)


def _format_schema_error(error: ValidationError) -> str:
    # jsonschema says only that the instance "is too short" or "is too long".
    if error.validator in ("minItems", "maxItems", "minLength", "maxLength"):
        size = len(cast("Sized", error.instance))
        return f"{error.json_path}: its length is {size}, but {error.validator} is {error.validator_value}"
    return f"{error.json_path}: {error.message[-300:]}"


def validate_result(tx: Transaction, task: Task, result: Result) -> list[str]:
    """Return a message for each way in which `result` fails the schema or verification rules of `task`."""
    errors: list[str] = []
    if task.result_schema:
        errors += get_schema_errors(task.result_schema, decode_result(task, result.asset))
    if task.verification:
        root, text = tasks.require_row(tx, task.run_id), _to_text(bundles.get_asset_content(result.asset))
        errors += filter(
            None, (_check_rule(rule, root, text, result.gdi) for rule in task.verification.rules)
        )
    return errors


def _check_rule(rule: Rule, root: Task, text: str, gdi: float | None) -> str | None:
    if rule.type == "min_length" and len(text) < rule.value:
        return f"The result has {len(text)} characters, and needs {rule.value:g}."
    if rule.type == "must_reference_context" and rule.value:
        context, folded = [root.id, *root.signals], text.casefold()
        if not any(word.casefold() in folded for word in context):
            return f"The result must mention one of: {', '.join(context)}."
    if rule.type == "min_gdi" and (gdi or 0) < rule.value:
        actual = "an inline result has none, so publish one" if gdi is None else f"this one has {gdi:.1f}"
        return f"The result must be a Capsule with a GDI of {rule.value:g}; {actual}."
    return None


def _to_text(content: Json) -> str:
    return content if isinstance(content, str) else encode_json(content).decode()


def build_inline_result(node_id: str, task: Task, result: Json, git: GitState | None = None) -> Result:
    if len(_to_text(result).encode(errors="replace")) > MAX_RESULT_BYTES:
        raise ApiError(
            413, "payload_too_large", "The result exceeds the limit of 8 MiB.", "Send a smaller result."
        )
    asset = {
        "type": "Capsule",
        "summary": task.title,
        "content": result,
        "task_id": task.id,
        "source_node_id": node_id,
    }
    if git:
        asset["git"] = to_builtins(git)
    return Result(asset | {"asset_id": compute_asset_id(asset)})
