"""The child's side of ``Context.call``: ``worker MODULE:FUNCTION ARGUMENTS ANSWER_FILE``."""

import json
import pkgutil
import sys
from pathlib import Path

from bench.context import attempt

if __name__ == "__main__":
    name, arguments, answer = sys.argv[1:]
    outcome = attempt(lambda: pkgutil.resolve_name(name)(**json.loads(arguments)))
    if outcome["status"] == "failed":
        sys.exit(outcome["reason"])
    Path(answer).write_text(json.dumps(outcome, default=lambda value: value.tolist()))
