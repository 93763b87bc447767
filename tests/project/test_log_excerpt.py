from covey.project.log_excerpt import extract_log_excerpt
from covey.protocol.delivery import MAX_LOG_LENGTH


def test_first_failure_survives_a_long_report_after_it():
    lines = (
        ["passed"] * 500 + ["==== FAILURES ====", "No module named 'size'"] + ["x" * 300] * 50 + ["1 failed"]
    )
    excerpt = extract_log_excerpt("\n".join(lines))
    assert excerpt.startswith("==== FAILURES ====\nNo module named 'size'\n")
    assert (excerpt.endswith("\n1 failed"), len(excerpt) <= MAX_LOG_LENGTH) == (True, True)


def test_output_reads_as_a_terminal_would_show_it():
    assert extract_log_excerpt("10%\r100%\r\n\x1b[31mFAIL\x1b[0m test\n") == "100%\nFAIL test"
