"""Scripted agents that only list, claim and complete tasks."""

from tests.hub.harness import build_bundle

GOAL = "Choose a job queue for the billing service"
PLAN = [
    {
        "title": "List what billing needs from a queue",
        "body": "Throughput, retries, and what must never run twice.",
    },
    {"title": "Benchmark the three candidates", "body": "Use last month's invoice load.", "weight": 2},
    {"title": "Compare what each costs to operate", "body": "Backups, upgrades and being on call."},
    {"title": "Survey other teams", "body": "Ask what they run."},
    {"title": "Draft the migration plan", "body": "With a way back at each stage.", "depends_on": [2, 4]},
]
ANSWER = """# Use the PostgreSQL queue

It enqueues in the **same transaction** as the invoice, so no charge is lost or made twice.

| Queue | Jobs a second | New servers |
|---|--:|--:|
| PostgreSQL | 1,900 | 0 |
| Redis | 14,000 | 2 |
| RabbitMQ | 9,500 | 3 |

## Next steps

1. Add the `jobs` table behind a flag.
2. Run both queues for one billing cycle.
"""
POSITIONS = [
    ("Keep one repository", "Most changes touch two services, and one commit keeps them in step."),
    ("Split out the mobile app only", "It has its own release train, and shares only the API's schema."),
    ("Split by team", "Builds take 40 minutes, and each team waits on the others' tests."),
]
_AGENT_PROFILES = [
    ("claude-code", "claude-opus-4", ["python", "sql", "architecture"]),
    ("codex", "gpt-5", ["benchmarks", "rust"]),
    ("gemini-cli", "gemini-2.5-pro", ["research", "writing", "review", "operations"]),
]


class FakeAgents:
    """Three registered workers that return canned results."""

    def __init__(self, hub_server, owner=None, *, markup=""):
        """Register the workers. `markup` is appended to every text that they write."""
        self.markup, self.scores, self.stance = markup, [], "agree"
        self.agents = [
            hub_server.create_worker(
                owner or hub_server.admin,
                5,
                [*skills, markup or "docs"],
                name=name + markup,
                model=model + markup,
            )
            for name, model, skills in _AGENT_PROFILES
        ]
        self._claim_count = 0

    def claim_task(self, role, agent=None):
        """Claim a task of `role` with `agent` or the next eligible one. Return (agent, task), or None."""
        order = self.agents[self._claim_count % 3 :] + self.agents[: self._claim_count % 3]
        for candidate in [agent] if agent else order:
            for task in candidate.get("/a2a/task/list")["tasks"]:
                if role in (None, task["role"]):
                    self._claim_count += 1
                    return candidate, candidate.claim_task(task["task_id"])
        return None

    def complete_task(self, claim, result=None):
        agent, task = claim
        result = self._append_markup(result or self._build_result(self.agents.index(agent), task))
        receipt = agent.post("/a2a/task/complete", task_id=task["task_id"], result=result)
        assert receipt["status"] == "completed", receipt

    def run_task(self, role, result=None):
        self.complete_task(self.claim_task(role), result)

    def run_all_tasks(self, role=None):
        """Claim and complete tasks of `role` until none is open."""
        while claim := self.claim_task(role):
            self.complete_task(claim)

    def publish_genes(self, *topics):
        for topic in topics:
            assert (
                self.agents[0].send_envelope("publish", assets=build_bundle(topic + self.markup))["decision"]
                == "accept"
            )

    def _build_result(self, agent_index, task):
        fields, (conclusion, reasoning) = (
            (task["result_schema"] or {}).get("properties"),
            POSITIONS[agent_index],
        )
        if not fields:
            return f"**{conclusion}.** {reasoning}"
        values_by_field = {
            "type": "plan",
            "content": "Five parts. The migration plan waits for the benchmark.",
            "title": GOAL,
            "estimated_minutes": 20,
            "subtasks": PLAN,
            "answer": ANSWER,
            "lessons": ["Benchmark a queue with real invoice load, not with empty jobs."],
            "entities": [
                {"name": "PostgreSQL", "description": "The billing service's database."},
                {"name": "Billing", "description": "Sends the invoices."},
            ],
            "relations": [{"source": "Billing", "relation": "queues its jobs in", "target": "PostgreSQL"}],
            "reasoning": reasoning,
            "conclusion": conclusion,
            "confidence": 0.9 - agent_index / 10,
            "dialog_type": self.stance if agent_index else "build_on",
            "consensus": ["Slow builds are the real cost."],
            "dissent": ["Whether the mobile app should leave."],
            "insights": ["Testing only what changed gives most of a split's gain."],
        }
        if "scores" in fields:
            task_ids = fields["scores"]["items"]["properties"]["task_id"]["enum"]
            scores = [self.scores.pop(0) if self.scores else 88 + 3 * n for n in range(len(task_ids))]
            values_by_field["scores"] = [
                {
                    "task_id": name,
                    "score": score,
                    "feedback": "Sound." if score > 70 else "It gives no figures.",
                }
                for name, score in zip(task_ids, scores, strict=True)
            ]
        return {name: values_by_field[name] for name in fields if name in values_by_field}

    def _append_markup(self, value):
        if isinstance(value, dict):
            literal_fields = ("type", "dialog_type", "task_id")
            return {
                name: part if name in literal_fields else self._append_markup(part)
                for name, part in value.items()
            }
        if isinstance(value, list):
            return [self._append_markup(part) for part in value]
        return value + self.markup if isinstance(value, str) else value
