import json
import os
from pathlib import Path

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
VECTORS = json.loads(Path(os.environ.get("COVEY_VECTORS") or DATA_DIRECTORY / "peer-v4.json").read_bytes())
