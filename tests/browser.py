"""Looking at a page in a real browser, which can reach no host."""

import html
import json
import re
import shutil
import subprocess

import pytest

needs_browser = pytest.mark.skipif(
    not shutil.which("chromium"), reason="needs Chromium"
)


def probed(page, probe, folder, scheme=1):
    """Return the JSON that the script ``probe`` makes the page's title.

    ``scheme`` is 1 for light colours and 0 for dark ones.
    """
    (path := folder / "probed.html").write_text(page + probe, encoding="utf-8")
    flags = (
        "--headless --no-sandbox --disable-gpu --disable-background-networking "
        f"--dump-dom --blink-settings=preferredColorScheme={scheme}"
    )
    offline = "--host-resolver-rules=MAP * ~NOTFOUND"
    command = ["chromium", *flags.split(), offline, f"--user-data-dir={folder}"]
    dom = subprocess.check_output([*command, path.as_uri()], text=True)
    return json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))
