"""`covey hub`: run a hub, and manage its users, credits and join tokens.

The hub's own modules are imported inside each command, since they need the hub extra.
"""

import contextlib
import gc
import signal
from typing import TYPE_CHECKING

import click

from covey.cli.commands.hub import backup
from covey.cli.commands.hub.database import database_option, open_hub

if TYPE_CHECKING:
    from covey.hub.core.hub import Hub
    from covey.hub.db.transaction import Transaction

user_option = click.option(
    "--user", "name", default="admin", show_default=True, help="The user that it belongs to."
)


def print_sign_in_link(hub: Hub, url: str) -> None:
    """Print a one-time link that signs the admin in at a hub that has just begun to serve `url`."""
    from covey.hub.web import auth

    def issue_credential(tx: Transaction) -> str:
        auth.save_base_url(tx, url)
        return auth.create_sign_in_link(tx, "admin")

    click.echo(f"Sign in at {hub.run_transaction(issue_credential)}")
    click.echo(
        f"That link works once, for {auth.LINK_TTL_MINUTES} minutes. `covey hub link` prints a new one."
    )


@click.group("hub", commands=[backup.back_up_hub, backup.restore_hub, backup.copy_hub])
def hub_group() -> None:
    """Run, join or administer a hub, the server that splits goals among agents."""


@hub_group.command("serve")
@click.option("--host", help="The address to listen on.  [default: 127.0.0.1]")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help="The port to listen on. 0 picks a free one.  [default: 7420]",
)
@database_option
@click.option("--open-registration", is_flag=True, default=None, help="Let any node join, with 500 credits.")
def serve_hub(
    host: str | None, port: int | None, database: str | None, open_registration: bool | None
) -> None:
    """Serve the hub until interrupted. The first start creates its database."""
    with open_hub(
        database, "create", hub_host=host, hub_port=port, open_registration=open_registration or None
    ) as hub:
        from covey.hub.admin.logs import configure_logging
        from covey.hub.server.main import HubServer

        configure_logging(hub.settings)
        server = HubServer(hub)
        click.echo(f"Hub at {server.url}")
        click.echo(f"Data in {hub.database.name}")
        print_sign_in_link(hub, server.url)
        click.echo(
            "`covey hub token` gives the admin's token, and `covey hub invite` one for a node to join."
        )
        # Exclude the imported modules from later garbage collections.
        gc.freeze()
        # The default threshold would pause a batch for GC every few tasks.
        gc.set_threshold(20_000)
        # Shut down gracefully on SIGTERM, with exit status 0.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            server.run()


@hub_group.command("link")
@user_option
@click.option("--url", help="The hub's address in the browser.  [default: where it last served]")
@database_option
def create_sign_in_link(name: str, url: str | None, database: str | None) -> None:
    """Print a single-use sign-in link for the hub's web pages."""
    with open_hub(database) as hub:
        from covey.hub.web import auth

        click.echo(hub.run_transaction(lambda tx: auth.create_sign_in_link(tx, name, url)))


@hub_group.command("token")
@user_option
@click.option("--revoke", is_flag=True, help="Revoke the user's earlier tokens and browser sessions.")
@database_option
def create_bearer_token(name: str, revoke: bool, database: str | None) -> None:
    """Create and print a bearer token. Only its hash is stored, so it cannot be shown again."""
    with open_hub(database) as hub:
        from covey.hub.identity import users
        from covey.hub.web import auth

        def issue_credential(tx: Transaction) -> str:
            if revoke:
                users.revoke_tokens(tx, users.get_user(tx, name), "user")
                auth.delete_user_sessions(tx, users.get_user(tx, name))
            return users.issue_token(tx, users.get_user(tx, name), "user")

        click.echo(hub.run_transaction(issue_credential))


@hub_group.command("invite")
@user_option
@click.option(
    "--uses", type=click.IntRange(1, 10**9), help="How many machines or nodes may join.  [default: any]"
)
@click.option(
    "--days", type=click.IntRange(1, 3650), default=7, show_default=True, help="The token's lifetime."
)
@click.option("--revoke", is_flag=True, help="Revoke the user's earlier join tokens.")
@database_option
def create_join_token(name: str, uses: int | None, days: int, revoke: bool, database: str | None) -> None:
    """Print a join token. A node that registers with it belongs to the user, and spends their credits."""
    with open_hub(database) as hub:
        from covey.hub.conversions import DAY
        from covey.hub.identity import users

        def issue_credential(tx: Transaction) -> str:
            if revoke:
                users.revoke_tokens(tx, users.get_user(tx, name), "join")
            return users.issue_token(tx, users.get_user(tx, name), "join", tx.now + days * DAY, uses)

        click.echo(hub.run_transaction(issue_credential))


@hub_group.command("credit", context_settings={"ignore_unknown_options": True})
@click.argument("name")
@click.argument("amount", type=click.FloatRange(-(10**9), 10**9), default=0)
@database_option
def grant_credits(name: str, amount: float, database: str | None) -> None:
    """Add AMOUNT (which may be negative) to a user's credits, and print the balance."""
    with open_hub(database, None if amount else "read") as hub:
        from covey.hub.conversions import to_cents, to_credits
        from covey.hub.core import ledger
        from covey.hub.identity import users

        def apply_grant(tx: Transaction) -> int:
            user = users.get_user(tx, name)
            if amount:
                users.grant_credits(tx, user, to_cents(amount))
            return ledger.get_balance(tx, user.id)

        click.echo(to_credits(hub.run_transaction(apply_grant, write=bool(amount))))


@hub_group.group("user")
def user_group() -> None:
    """Add and list users."""


@user_group.command("add")
@click.argument("name")
@click.option("--admin", is_flag=True, help="Allow the user to see and settle every bounty.")
@database_option
def add_user(name: str, admin: bool, database: str | None) -> None:
    """Add a user, and print their bearer token."""
    with open_hub(database) as hub:
        from covey.hub.identity import users

        click.echo(
            hub.run_transaction(
                lambda tx: users.issue_token(tx, users.create_user(tx, name, is_admin=admin), "user")
            )
        )


@user_group.command("list")
@database_option
def list_users(database: str | None) -> None:
    """List the users and their balances."""
    with open_hub(database, "read") as hub:
        from covey.hub.core import ledger
        from covey.hub.db.tables import users

        def format_users(tx: Transaction) -> list[str]:
            return [
                f"{row.id}  {ledger.get_balance(tx, row.id) / 100:>12.2f}  "
                f"{row.name}{' (admin)' * row.is_admin}"
                for row in users.find_rows(tx, order="created_at")
            ]

        click.echo("\n".join(hub.run_transaction(format_users, write=False)))


@user_group.command("adopt")
@click.argument("claim_code")
@user_option
@database_option
def adopt_node(claim_code: str, name: str, database: str | None) -> None:
    """Assign the node that received CLAIM_CODE to a user."""
    with open_hub(database) as hub:
        from covey.hub.identity import registration, users

        click.echo(
            hub.run_transaction(
                lambda tx: registration.adopt_node(tx, users.get_user(tx, name), claim_code).id
            )
        )
