"""The limits that all the jobs of one `covey work` share."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from covey.project.project import Log
from covey.protocol.usage import Budget, BudgetState, Usage, sum_usage
from covey.system.process_runner import POLL_SECONDS, StopCondition

_AGENTS_WITH_ONLY_TOKENS = ("codex", "gemini")


class WorkerBudget:
    """Totals what the worker's attempts use, and logs when that nears or reaches `budget`. Thread-safe."""

    def __init__(self, budget: Budget, job_count: int, log: Log) -> None:
        self.budget = budget
        self.job_count = job_count
        self.usage = Usage()
        self.on_usage: Callable[[Usage], None] = lambda _: None
        """Called with each new total."""
        self._log = log
        self._lock = threading.Condition()
        self._allowances: list[float] = []
        self._state: BudgetState = "within"
        self._announced_agents: set[str] = set()

    @property
    def is_exhausted(self) -> bool:
        return self._state == "exhausted"

    def add_usage(self, usage: Usage) -> None:
        with self._lock:
            self.usage = sum_usage([self.usage, usage])
            self.on_usage(self.usage)
            previous_state, self._state = self._state, self.budget.get_state(self.usage)
            if self._state != previous_state:
                prefix = "stopping" if self.is_exhausted else "warning"
                self._log(f"{prefix}: this worker has used {self.budget.describe_use(self.usage)}")

    @contextlib.contextmanager
    def reserve_cost(self, should_stop: StopCondition) -> Iterator[float | None]:
        """Yield the dollars that one turn may use, or None without a limit on cost.

        An agent may report its cost only when its turn ends, so running turns hold disjoint allowances. This
        waits while the others hold all that remains, and yields 0 if it is stopped or nothing remains.
        """
        if not self.budget.max_cost_usd:
            yield None
            return
        while True:
            is_stopping = should_stop()
            with self._lock:
                unreserved = self.budget.max_cost_usd - (self.usage.cost_usd or 0) - sum(self._allowances)
                if unreserved > 0 or is_stopping or self.is_exhausted or not self._allowances:
                    allowance = max(unreserved, 0) / (self.job_count - len(self._allowances))
                    self._allowances.append(allowance)
                    break
                self._lock.wait(POLL_SECONDS)
        try:
            yield allowance
        finally:
            with self._lock:
                self._allowances.remove(allowance)
                self._lock.notify_all()

    def announce_agent(self, agent_name: str, *, reports_cost: bool | None) -> None:
        """Log that `agent_name` reports no cost, if that is known before it has run."""
        has_tokens = agent_name.partition(":")[0] in _AGENTS_WITH_ONLY_TOKENS
        if reports_cost is False and (has_tokens or self.budget):
            self.warn_of_unreported(agent_name, has_tokens=has_tokens)

    def warn_of_unreported(self, agent_name: str, *, has_tokens: bool) -> None:
        """Log, once for each agent, that it reports no cost."""
        with self._lock:
            if agent_name in self._announced_agents:
                return
            self._announced_agents.add(agent_name)
        prefix = "warning: " * bool(self.budget.max_cost_usd or (self.budget and not has_tokens))
        if has_tokens:
            text = "reports tokens but no cost, so --max-cost cannot limit it. --max-tokens can"
        else:
            text = "reports neither tokens nor cost, so only --max-tasks and --max-time can limit it"
        self._log(f"{prefix}{agent_name} {text}")
