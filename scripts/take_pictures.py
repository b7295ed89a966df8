"""Takes screenshots of the message and the HTML report of a job that libfabric 1.11.0 aborts."""

from __future__ import annotations

import html
import io
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import Browser, sync_playwright

REPOSITORY = Path(__file__).resolve().parent.parent
IMAGES = REPOSITORY / "docs/images"
WIDTH = 940

COMMAND = "forkguard run --out out/run1 mpirun -n 2 python train.py"
JOB = """\
import torch
from mpi4py import MPI
from torch.utils.data import DataLoader


def main():
    loader = DataLoader(torch.arange(64), batch_size=8, num_workers=2)
    MPI.COMM_WORLD.Barrier()
    for batch in loader:
        total = MPI.COMM_WORLD.allreduce(int(batch.sum()))
        print("total:", total)


main()
"""
TERMINAL = """\
<body style="margin: 0; background: #1b1f24; color: #e2e5e9">
<pre style="margin: 0; padding: 18px 20px; font: 13px/1.5 'Liberation Mono'; white-space: pre-wrap"
>{}</pre>"""


def _abort(directory: str) -> tuple[str, str]:
    """Return what the first rank to fork printed, and the report."""
    Path(directory, "train.py").write_text(JOB)
    stack = [str(REPOSITORY / "scripts/efa-stack"), "--"]
    job = subprocess.run([*stack, *COMMAND.split()], cwd=directory, capture_output=True, text=True)
    message = re.search(r"^(forkguard\[\d+\]:).*\n(?:\1.*\n)+", job.stderr, re.M)
    if not message:
        sys.exit(f"The job printed no diagnosis:\n{job.stderr}")
    report = ["forkguard", "report", "out/run1", "--format", "html", "--fail-on", "never"]
    page = subprocess.check_output(report, cwd=directory, text=True)
    return message[0].replace(f"{directory}/", "").replace(sys.base_prefix, "/usr"), page


def _photograph(browser: Browser, content: str, down_to: str, margin: int, name: str) -> None:
    page = browser.new_page(viewport={"width": WIDTH, "height": 100})
    page.set_content(content)
    bottom = page.locator(down_to).evaluate("element => element.getBoundingClientRect().bottom")
    page.set_viewport_size({"width": WIDTH, "height": int(bottom) + margin})
    picture = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    picture.quantize(128, Image.Quantize.MAXCOVERAGE, kmeans=1).save(IMAGES / name, optimize=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        message, report = _abort(directory)
    terminal = TERMINAL.format(html.escape(f"$ {COMMAND}\n{message.rstrip()}"))
    flags = ["--disable-gpu", "--disable-lcd-text", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        _photograph(browser, terminal, "pre", 0, "message.png")
        _photograph(browser, report, "#timeline", 24, "report.png")


if __name__ == "__main__":
    main()
