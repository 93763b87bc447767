"""Drives a mode's step function directly, without a server or a database."""

import itertools
from fractions import Fraction

import msgspec

from covey.hub.db.tables import RunTerms
from covey.hub.modes import base
from covey.hubclient.accounts import Policy

RUN_ID = "run"
MERGED = {"answer": "Merged"}
DEFAULT_TERMS = RunTerms(
    policy=Policy(),
    lifetime_ms=86_400_000,
    assignment_ms=60_000,
    min_reputation=0,
    min_model_tier=0,
    allowed_models=[],
    execution_mode=None,
    provider_node_id=None,
    fee_percent=10,
    commission_percent=5,
    priority_window_ms=1000,
)


class ModeDriver:
    """Starts `mode` with the given terms. `effects` holds the effects of the latest event."""

    def __init__(self, mode, **terms):
        self.mode, self.state = mode, mode.state()
        terms = msgspec.structs.replace(DEFAULT_TERMS, **terms)
        self.goal = base.Goal(RUN_ID, "Title", "Brief", [], 0.5, terms, now=0)
        self._submission_numbers = itertools.count(1)
        self.send_event(base.Started())

    def send_event(self, event):
        """Apply `event`. Also check that the step is deterministic and leaves its input state unchanged."""
        stored = msgspec.json.encode(self.state)
        state, effects = self.mode.step(self.goal, self.state, event)
        assert msgspec.json.encode(self.state) == stored
        restored = msgspec.json.decode(stored, type=self.mode.state)
        assert self.mode.step(self.goal, restored, event) == (state, effects)
        self.state, self.effects = state, list(effects)
        return self.effects

    def send_command(self, request, node_id=None):
        assert isinstance(request, self.mode.commands)
        return self.send_event(base.Command(node_id, request))

    def make_work(self, node_id, took_ms=0):
        number = next(self._submission_numbers)
        return base.WorkResult(node_id, f"submission-{number}", f"asset-{number}", took_ms)

    def complete_task(self, key, node_id, result="Done"):
        """Complete the task `key` as `node_id`, and return the submission id."""
        work = self.make_work(node_id)
        self.send_event(base.Completed(key, [work], result))
        return work.submission_id

    def list_effects(self, effect_type):
        return [effect for effect in self.effects if isinstance(effect, effect_type)]

    @property
    def offers(self):
        return {offer.key: offer for offer in self.list_effects(base.Offer)}

    @property
    def answer(self):
        (answer,) = self.list_effects(base.Answer)
        return answer

    @property
    def percentages(self):
        """The answer's exact share of the bounty for each (role, node id), in percent."""
        totals = {}
        for share in self.answer.shares:
            totals[share.role, share.node_id] = (
                totals.get((share.role, share.node_id), Fraction()) + share.part * 100
            )
        return totals

    @property
    def report(self):
        return self.mode.report(self.state)


def make_scores(scores_by_key):
    rows = [
        {"task_id": base.make_task_id(RUN_ID, key), "score": score, "feedback": f"Fix {key}."}
        for key, score in scores_by_key.items()
    ]
    return {"scores": rows}
