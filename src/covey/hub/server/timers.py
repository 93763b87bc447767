"""The handler of each kind of timer. The kinds are stored in the `jobs` table, so they must not change."""

from covey.hub.admin import retention
from covey.hub.assets import publishing
from covey.hub.collaboration import teams
from covey.hub.conversions import DAY, HOUR
from covey.hub.core.jobs import TimerTable
from covey.hub.identity import registration, reputation
from covey.hub.llm import complexity
from covey.hub.memory import extraction
from covey.hub.runs import bounties, deadlines, engine, liveness, placement, scheduler, task_actions
from covey.hub.sealed import execution

TIMERS = TimerTable(
    handlers={
        "forget": retention.delete_expired_rows,
        "forget_files": retention.delete_expired_files,
        "asset_used": publishing.handle_asset_used,
        "assess_asset": publishing.reassess_asset,
        "forget_fetches": publishing.prune_fetches,
        "session_nudge": teams.remind_idle_member,
        "forget_strangers": registration.delete_unadopted_nodes,
        "decay_penalties": reputation.decay_penalties,
        "start_unestimated": complexity.handle_estimate_timeout,
        "asset_promoted": extraction.extract_knowledge,
        "expire_run": bounties.expire_run,
        "task_deadline_approaching": deadlines.emit_deadline_warning,
        "task_overdue": deadlines.emit_overdue_event,
        "mode_timer": engine.fire_timer,
        "remind_owner": engine.remind_owner,
        "check_attendance": liveness.check_liveness,
        "ask_everyone": placement.expire_preferences,
        "task_executor": placement.fall_back_to_llm,
        "staff_task": scheduler.retry_dispatch,
        "fill_worker": scheduler.fill_worker,
        "sweep_workers": scheduler.sweep_workers,
        "expire_assignment": task_actions.expire_assignment,
        "sweep_sealed": execution.sweep_ended_jobs,
    },
    intervals_ms={
        "forget": HOUR // 6,
        "forget_files": DAY // 4,
        "forget_fetches": DAY,
        "forget_strangers": DAY,
        "decay_penalties": DAY,
        "sweep_workers": scheduler.SWEEP_INTERVAL_MS,
        "sweep_sealed": HOUR,
    },
)
