"""`covey completion`."""

import click
from click import shell_completion

_SHELLS = {
    "bash": shell_completion.BashComplete,
    "zsh": shell_completion.ZshComplete,
    "fish": shell_completion.FishComplete,
}


@click.command("completion")
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def print_completion_script(context: click.Context, shell: str) -> None:
    """Print the script that makes Tab complete commands, task ids, keys and agents.

    \b
    bash, in ~/.bashrc:  eval "$(covey completion bash)"
    zsh, in ~/.zshrc:    eval "$(covey completion zsh)"
    fish, once:          covey completion fish > ~/.config/fish/completions/covey.fish
    """
    click.echo(_SHELLS[shell](context.find_root().command, {}, "covey", "_COVEY_COMPLETE").source())
