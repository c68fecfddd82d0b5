"""Renders sections of text, tables and media as a self-contained HTML page. Every report uses it."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from deftly.files import write_bytes


@dataclass(frozen=True)
class Media:
    """A PNG image or an MP4 video."""

    content: bytes
    caption: str

    @property
    def is_video(self) -> bool:
        return not self.content.startswith(b"\x89PNG")

    @property
    def url(self) -> str:
        mime_type = "video/mp4" if self.is_video else "image/png"
        return f"data:{mime_type};base64,{base64.b64encode(self.content).decode()}"


@dataclass(frozen=True)
class Section:
    title: str
    paragraphs: Sequence[str] = ()
    table: Sequence[Sequence[str]] = ()
    """The rows. The first cell of each is its header."""
    media: Sequence[Media] = ()
    scene: str = ""
    """A `Scene` as JSON, for the interactive 3D viewer."""


def write_page(path: Path, title: str, sections: Sequence[Section]) -> None:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("deftly", "reports"), autoescape=True)
    # The page's Content-Security-Policy allows only this script, by its digest.
    script = Path(__file__).with_name("viewer.js").read_text() if any(section.scene for section in sections) else ""
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = environment.get_template("page.html").render(title=title, sections=sections, script=script, digest=digest)
    write_bytes(path, page.encode())
