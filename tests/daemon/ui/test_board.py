"""Planning work on the board, and merging it, with real workers and a real repository."""

from playwright.sync_api import expect

from covey.daemon.ui.work_graph import lay_out_work
from covey.operations.work import WorkItem
from tests.support.projects import CHECK
from tests.support.waiting import wait_until


def open_task_dialog(user, task_id):
    user.click_control(f"Change {task_id}")
    user.wait_for_dialog()


def test_tasks_are_added_edited_reprioritised_cancelled_and_retried(project, user):
    keyboard = user.page.keyboard
    keyboard.press("2")
    user.expect_text("No tasks yet")
    user.wait_until_live()
    for task_id, deps in ("schema", ""), ("api", "schema"):
        keyboard.press("c")
        user.wait_for_dialog()
        keyboard.type(f"Write the {task_id}")
        user.fill_field("Detail", "\nAs agreed")
        user.locate_element("[name=task_id]:visible").fill(task_id)
        user.locate_element("[name=deps]").fill(deps)
        user.click_dialog_control("Add the task")
    user.expect_text("after schema", "#work-api")
    user.expect_text("repository", "#sidebar")
    user.locate_field("Priority of api").select_option("9")
    wait_until(lambda: project.get_task("api").priority == 9)

    # Saving sends only what was changed, so it keeps a concurrent edit of another field.
    open_task_dialog(user, "schema")
    project.run_covey("task", "edit", "schema", "--detail", "Newer", "--priority", "2")
    user.fill_field("Title", "Design the schema")
    user.locate_element("[name=deps]").fill("api")
    with user.expect_console_errors("400"):
        user.click_control("Save")
        expect(user.locate_element("dialog .error")).to_be_visible()
    user.locate_element("[name=deps]").fill("")
    user.click_dialog_control("Save")
    task = project.get_task("schema")
    assert (task.title, task.detail, task.priority) == ("Design the schema", "Newer", 2)

    user.click_control("Graph", "link")
    expect(user.locate_element("#graph .step")).to_contain_text(["Design the schema", "Write the api"])
    expect(user.locate_element("#graph .edge")).to_have_count(1)
    user.click_control("List", "link")
    user.wait_until_live()
    keyboard.press("j")
    keyboard.press("j")
    expect(user.locate_element(":focus")).to_have_text("Write the api")

    keyboard.press("/")
    keyboard.type("API write")
    with user.page.expect_navigation():
        keyboard.press("Enter")
    expect(user.locate_element("main [data-item-link]")).to_have_text(["Write the api"])
    user.audit_page("node-search")

    open_task_dialog(user, "api")
    user.click_control("Cancel the task…")
    user.click_dialog_control("Cancel the task")
    user.expect_text("no longer wanted", "#work-api")
    open_task_dialog(user, "api")
    user.click_dialog_control("Retry")
    user.expect_text("replaced by", "#work-api")


def test_plan_is_imported_only_as_previewed(project, user):
    plan = project.repository / "plan.md"
    plan.write_text("- [ ] Parent\n  - [ ] Child\n- [x] Old\n")
    user.open_path("/board")
    user.click_control("Import a plan")
    user.wait_for_dialog()
    user.fill_field("File", "absent.md")
    with user.expect_console_errors("400"):
        user.click_control("Preview")
        user.expect_text("absent.md cannot be read", "dialog")
    user.fill_field("File", "plan.md")
    user.click_control("Preview")
    user.expect_text("2 new tasks, 1 marked as done", "dialog")
    plan.write_text(plan.read_text() + "".join(f"- [ ] Step {number}\n" for number in range(120)))
    user.click_control("Add 2 tasks")
    user.expect_text("changed after the preview, so nothing was added", "dialog")
    assert project.planner.tasks() == []
    user.click_dialog_control("Add 122 tasks")
    assert "Would add 0; 122 already" in project.run_covey("task", "add", "--file", plan, "--dry-run")

    user.click_control("Show all 122", "link")
    expect(user.locate_element(".work-row")).to_have_count(100)
    user.click_control("Next page", "link")
    expect(user.locate_element(".work-row")).to_have_count(22)


def test_merge_queue_merges_with_the_environment_of_covey_ui(project, user):
    project.run_covey("init", "--check", f'{CHECK} && test -z "$FORBIDDEN"', "--yes")
    project.commit_files({})
    project.add_task("plain", "echo a > a")
    project.add_task("other", "echo b > b")
    project.add_task("guarded", "mkdir -p .github/workflows; echo x > .github/workflows/ci.yml")
    project.run_worker()
    # The pages act for the user even in a node that a running worker has started.
    user.page.goto("about:blank")
    project.machine.stop_node()
    project.start_worker("--as", "starter")
    wait_until(lambda: (status := project.machine.get_status()) and "starter" in status.seats)

    project.machine.env["FORBIDDEN"] = "1"
    user.sign_in(project.machine)
    user.open_path("/merges")
    user.click_control("Merge plain")
    user.expect_text("main fails the check by itself")
    del project.machine.env["FORBIDDEN"]
    user.sign_in(project.machine)
    user.open_path("/merges")
    user.click_control("Merge plain")
    user.expect_text("Merged 1 task into main")
    assert {"a", "b"} & project.list_files() == {"a"}

    user.click_control("Merge 2 tasks")
    user.expect_text("Changes protected paths: .github/workflows/ci.yml")
    user.expect_text("covey task approve guarded", "#merge-job")
    user.audit_page("node-merges-held")
    user.click_control("Approve")
    user.locate_field("Method").select_option("squash")
    expect(user.locate_element("article")).to_have_count(0)
    user.click_control("Merge 1 task")
    wait_until(lambda: {"b", ".github/workflows/ci.yml"} <= project.list_files())
    assert len(project.run_git("log", "-1", "--format=%p").split()) == 1


def test_graph_shows_a_cycle_that_two_machines_made():
    edges = {"a": ["c"], "b": ["a"], "c": ["b", "c"], "alone": ["absent"]}
    (layout,), (independent_item,) = lay_out_work(
        {
            name: WorkItem(task_id=name, name=name, title=name, state="stuck", deps=deps, created_at=0)
            for name, deps in edges.items()
        }
    )
    assert (len(layout.boxes), len(layout.edges), independent_item.name) == (3, 2, "alone")
