"""The three processes, and the protocol between them.

    rank                          server                  worker
    client.py  ── import, fork ─> main.py  ── fork ─────> worker.py
    popen.py   ── descriptors.py, then payload.py ──────> worker.py

channel.py sends the messages. The server reports a worker's exit code through a pipe.
"""
