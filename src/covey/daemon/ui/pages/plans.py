"""Imports a plan as `covey task add --file` does, after a preview."""

import io
import os

from msgspec import Struct
from starlette.responses import Response

from covey.client.session import Session
from covey.daemon.ui.page_context import PageContext
from covey.daemon.ui.projects import list_directories
from covey.daemon.ui.routing import register_action, register_resource
from covey.daemon.ui.templating import render_fragment, templates
from covey.errors import CoveyError
from covey.operations.table import CreateTask
from covey.protocol.canonical_json import compute_short_hash, encode_compact
from covey.taskfile.importer import ImportPlan, apply_import, plan_import
from covey.taskfile.models import TaskFile
from covey.taskfile.parser import FORMATS, parse_task_directory, parse_task_file

_MAX_PREVIEW_ROWS = 200
_PASTED_NAME = "pasted.txt"
"""With this suffix, a tool's format is recognised, and any other text is read as a checklist."""


class _ImportForm(Struct):
    directory: str = ""
    text: str = ""
    path: str = ""
    format: str = ""
    digest: str = ""
    """Of the preview that the user confirmed. Without it, nothing is added."""


@register_resource("/dialogs/import")
async def get_import_dialog(context: PageContext) -> Response:
    return render_fragment("import_dialog", directories=await list_directories(context), formats=FORMATS)


@register_action("/import")
async def import_plan(context: PageContext) -> dict[str, object]:
    form = await context.parse_body(_ImportForm)
    directory = form.directory or context.state_directory.path

    def run_import(session: Session) -> dict[str, object]:
        task_file = _read_task_file(form)
        plan = plan_import(session, task_file, CreateTask(title="", anywhere=not form.directory))
        digest = _compute_digest(plan)
        if form.digest == digest:
            apply_import(session, plan)
            return {"added_count": len(plan.additions)}
        html = templates.get_template("import_preview.html").render(
            plan=plan,
            titles={addition.task_id: addition.title for addition in plan.additions},
            rows=plan.additions[:_MAX_PREVIEW_ROWS],
            label=FORMATS[task_file.format].label,
            digest=digest,
            has_changed=bool(form.digest),
        )
        return {"html": html}

    return await context.run_with_session(run_import, directory)


def _read_task_file(form: _ImportForm) -> TaskFile:
    if bool(form.text) == bool(form.path):
        raise CoveyError("Give either a path or the text of a plan.", code="invalid_argument")
    if form.format and form.format not in FORMATS:
        raise CoveyError(f"There is no format called {form.format[:64]!r}.", code="unknown_format")
    try:
        if form.text:
            source = io.BytesIO(form.text.encode(errors="replace"))
            return parse_task_file(source, _PASTED_NAME, form.format or None, has_path=False)
        path = os.path.join(form.directory or os.path.expanduser("~"), os.path.expanduser(form.path.strip()))
        if os.path.isdir(path):
            return parse_task_directory(path)
        with open(path, "rb") as file:
            return parse_task_file(file, path, form.format or None)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise CoveyError(f"{form.path} cannot be read: {reason}.", code="unreadable_file") from None
    except CoveyError as error:
        error.hint = "Choose its format." if error.code == "unknown_format" else error.hint
        raise


def _compute_digest(plan: ImportPlan) -> str:
    """It ignores generated ids, which differ each time that a file is read."""
    indexes = {addition.task_id: str(index) for index, addition in enumerate(plan.additions)}
    rows = [
        (each.title, each.detail, each.priority, sorted(indexes.get(name, name) for name in each.deps or ()))
        for each in plan.additions
    ]
    return compute_short_hash(encode_compact(rows))
