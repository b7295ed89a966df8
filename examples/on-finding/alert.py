"""Posts each error to the chat webhook in $ALERT_URL: --on-finding "python3 alert.py"."""

import json
import os
import sys
import urllib.request

finding = json.load(sys.stdin)
if finding["severity"] == "error":
    run = finding["run"]
    text = f"Job {', '.join(run['jobs']) or run['id']} of {run['user']}: {finding['title']}"
    for markup, plain in ("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"):
        text = text.replace(markup, plain)
    body, headers = json.dumps({"text": text}).encode(), {"Content-Type": "application/json"}
    urllib.request.urlopen(
        urllib.request.Request(os.environ["ALERT_URL"], body, headers), timeout=5
    )
