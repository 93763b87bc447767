"""`covey say`, `covey ask` and `covey inbox`."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor

from tests.support import cli_runner as support

cli_runner, cli_machine = support.cli_runner, support.cli_machine


def test_command_acts_as_selected_seat(cli_runner):
    with cli_runner.create_agent("listener") as listener:
        cli_runner("say", "hello", "all")
        cli_runner("say", "-", "--to", "listener", stdin="piped\n", COVEY_AGENT="ci")
        assert cli_runner.run_json("say", "hi", "--as", "ann", COVEY_AGENT="ci") == {"deliveredNow": 1}
        received = [(message.address.partition("/")[2], message.text) for message in listener.inbox()]
    assert received == [("human", "hello all"), ("ci", "piped"), ("ann", "hi")]


def test_ask_prints_reply_and_leaves_other_messages_unread(cli_runner):
    with cli_runner.create_agent("expert") as expert, ThreadPoolExecutor() as pool:

        def answer_question():
            (question,) = expert.inbox(wait=30)
            expert.say("unrelated", to="asker")
            expert.reply(question, "42")

        pool.submit(answer_question)
        assert cli_runner("ask", "expert", "What", "is", "it?", "--as", "asker") == "42\n"
        assert cli_runner.run_json("ask", "expert", "Later?", "--wait", 0)["corr"] == expert.inbox()[0].corr
        assert "question stands" in cli_runner.run_expecting_error("ask", "expert", "Anyone?", "--wait", 1)
    for options in (["--peek"], []):
        assert [message["text"] for message in cli_runner.run_json("inbox", "--as", "asker", *options)] == [
            "unrelated"
        ]
    assert cli_runner("inbox", "--as", "asker") == "No unread mail.\n"


def test_inbox_prints_working_reply_command(cli_runner):
    cli_runner("inbox", "--as", "boss")
    corr = cli_runner.run_json("ask", "boss", "May I?\n\x1b[2J", "--wait", 0, "--as", "junior")["corr"]
    heading, *text, hint = cli_runner("inbox", "--as", "boss").splitlines()
    assert (heading.rpartition("/")[2], text) == ("junior asks:", ["  | May I?", "  | \ufffd[2J"])
    cli_runner(*shlex.split(hint.partition("covey")[2]), "--as", "boss")
    (reply,) = cli_runner.run_json("inbox", "--as", "junior")
    assert (reply["intent"], reply["corr"], reply["text"]) == ("reply", corr, "TEXT")


def test_follow_prints_each_message_on_arrival(cli_runner):
    cli_runner("inbox", "--as", "follower")
    with cli_runner.machine.spawn_command("inbox", "--follow", "--json", "--as", "follower") as follower:
        try:
            for text in ("one", "two"):
                cli_runner("say", text, "--to", "follower")
                assert json.loads(follower.stdout.readline())["text"] == text
        finally:
            follower.kill()


def test_empty_recipient_is_rejected(cli_runner):
    assert "must name an agent" in cli_runner.run_expecting_error("say", "private", "--to", "")
