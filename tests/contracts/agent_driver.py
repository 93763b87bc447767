"""Call the public `covey.Agent` API: one JSON request per stdin line, one JSON response per stdout line.

The release runs this script too, so it must use only documented names.
"""

import json
import sys

import msgspec

import covey


def serve_requests():
    print(json.dumps(covey.__file__), flush=True)
    agents = {}
    for line in sys.stdin:
        seat, method, arguments, keywords = json.loads(line)
        if seat not in agents:
            agents[seat] = covey.Agent(seat)
        try:
            response = {"result": msgspec.to_builtins(getattr(agents[seat], method)(*arguments, **keywords))}
        except covey.CoveyError as error:
            response = {"error": str(error)}
        print(json.dumps(response), flush=True)


if __name__ == "__main__":
    serve_requests()
