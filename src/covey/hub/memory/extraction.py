"""Extracts knowledge from promoted assets into the shared memory."""

from covey.hub.assets.bundles import get_asset_content
from covey.hub.conversions import parse_keywords
from covey.hub.db.tables import Job, assets, nodes
from covey.hub.db.transaction import Transaction
from covey.hub.identity import orgs
from covey.hub.identity.authentication import get_node_caller
from covey.hub.memory import knowledge, topics
from covey.hub.modes import extraction
from covey.hub.runs import bounties
from covey.hubclient.memory import Entity, Learnt
from covey.hubclient.prompts import format_value
from covey.hubclient.tasks import NewBounty


def extract_knowledge(tx: Transaction, job: Job) -> None:
    """Store a promoted asset's triggers as entities. With an LLM, also start a run that extracts more."""
    asset = assets.require_row(tx, job.subject, job.detail)
    if asset.status != "promoted":
        return
    summary, triggers = asset.body["summary"][:500], parse_keywords(asset.trigger_text)[:10]
    declared = Learnt(entities=[Entity(trigger[:100], summary) for trigger in triggers])
    knowledge.store_graph(tx, asset.org_id, asset.id, asset.search_text, declared)
    topics.announce_asset(tx, asset)
    publisher = get_node_caller(tx, nodes.require_row(tx, asset.node_id))
    if tx.settings.llm and (not asset.org_id or orgs.can_work(publisher.roles.get(asset.org_id))):
        text = format_value(get_asset_content(asset.body))
        request = NewBounty(title=summary, body=text, signals=triggers, org_id=asset.org_id or orgs.PUBLIC)
        bounties.start_run(
            tx, publisher, request, fixed_mode=extraction.MODE, origin="hub", source_id=asset.id
        )
