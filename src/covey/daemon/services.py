"""The node's background services."""

from covey.daemon.commits.eraser import start_commit_eraser
from covey.daemon.commits.service import start_commit_service
from covey.daemon.context import ServiceStarter
from covey.daemon.gdocs_service import start_gdocs_service
from covey.daemon.hooks.service import start_hook_service
from covey.daemon.hub_service import start_hub_service
from covey.daemon.mcp.http_service import start_http_service
from covey.daemon.notifications.service import start_notification_service
from covey.daemon.overview.service import start_overview_service
from covey.daemon.peers.hyperswarm_service import start_hyperswarm_service
from covey.daemon.peers.replica_health import start_replica_health_service
from covey.daemon.peers.service import start_peer_service
from covey.daemon.run_delivery import start_run_delivery
from covey.daemon.run_eraser import start_run_eraser
from covey.daemon.storage_health import start_storage_health_service
from covey.daemon.transcript_eraser import start_transcript_eraser
from covey.daemon.ui.service import start_ui_service

SERVICES: tuple[ServiceStarter, ...] = (
    start_peer_service,
    start_hyperswarm_service,
    start_commit_service,
    start_commit_eraser,
    start_hook_service,
    start_http_service,
    start_gdocs_service,
    start_overview_service,
    start_hub_service,
    start_run_delivery,
    start_run_eraser,
    start_replica_health_service,
    start_storage_health_service,
    start_transcript_eraser,
    start_notification_service,
    start_ui_service,
)
