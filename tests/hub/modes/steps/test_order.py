from fractions import Fraction

from covey.hub.conversions import MINUTE
from covey.hub.modes import base, order
from tests.hub.modes.steps.driver import ModeDriver


def test_exclusive_order_pays_provider_without_commission_or_acceptance():
    run = ModeDriver(order.MODE, execution_mode="exclusive", provider_node_id="provider")
    assert run.effects == [base.Offer(key="root", reserved_for="provider")]
    run.complete_task("root", "provider")
    assert run.percentages == {("platform_fee", None): 10, ("worker", "provider"): 90}
    assert not run.answer.needs_acceptance


def test_open_order_is_unreserved_after_priority_window():
    run = ModeDriver(order.MODE, execution_mode="open", provider_node_id="provider")
    (timer,) = run.list_effects(base.SetTimer)
    assert (run.offers["root"].reserved_for, timer.after_ms) == ("provider", 1000)
    assert run.send_event(base.TimerFired(timer.name)) == [base.Unreserve("root")]


def test_fast_worker_earns_one_fifth_more():
    run = ModeDriver(order.MODE, execution_mode="swarm", provider_node_id="provider")
    work = [run.make_work("fast", 15 * MINUTE), run.make_work("slow", 15 * MINUTE + 1)]
    run.send_event(base.Completed("root", work, "Done"))
    assert run.percentages == {
        ("platform_fee", None): 10,
        ("commission", "provider"): 5,
        ("worker", "fast"): Fraction(85 * 6, 11),
        ("worker", "slow"): Fraction(85 * 5, 11),
    }
