"""Counts each finding at the StatsD server in $STATSD: --on-finding "python3 metrics.py"."""

import json
import os
import socket
import sys

finding = json.load(sys.stdin)
host, _, port = os.environ.get("STATSD", "127.0.0.1:8125").rpartition(":")
counter = f"forkguard.{finding['problem']}.{finding['severity']}:1|c"
socket.socket(type=socket.SOCK_DGRAM).sendto(counter.encode(), (host, int(port)))
