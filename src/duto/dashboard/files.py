"""The page's own files."""

import base64
import hashlib
from pathlib import Path

STATIC = Path(__file__).with_name("static")
SIGN_IN = STATIC / "sign-in.html"
SIGN_IN_NEEDS = ("/static/sign-in.js", "/static/base.css", "/static/icon.svg")
# Not from `mimetypes`: a Windows registry may call .js plain text, which browsers refuse to run.
TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


def inline_script_hash() -> str:
    """Of the one script that cannot be a file, as it mends the address that files are found by."""
    page = (STATIC / "index.html").read_bytes()
    script = page.partition(b"<script>")[2].partition(b"</script>")[0]
    return f"sha256-{base64.b64encode(hashlib.sha256(script).digest()).decode()}"
