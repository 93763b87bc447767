"""The benchmarks. Their nodes notify nobody."""

import os

os.environ.update(COVEY_NOTIFY_DESKTOP="false", COVEY_NOTIFY_URL="", P2PA_NOTIFY_URL="")
