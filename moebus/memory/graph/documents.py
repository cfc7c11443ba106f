"""Extract text from files, and split it into passages."""

import io
import re
from collections.abc import Iterator
from typing import Literal

from moebus.core.errors import MoebusError

DocumentFormat = Literal["text", "markdown", "html", "pdf"]

FORMATS: dict[str, DocumentFormat] = {
    **dict.fromkeys([".txt", ".text", ".rst"], "text"),
    **dict.fromkeys([".md", ".markdown"], "markdown"),
    **dict.fromkeys([".html", ".htm", ".xhtml"], "html"),
    ".pdf": "pdf",
}
MAX_FILE_BYTES = 20 * 1024 * 1024
MAX_TEXT_CHARS = 4_000_000
PASSAGE_CHARS = 1200  # about the embedding model's training length
MAX_TITLE_CHARS = 200

_BLOCKS = re.compile("^(?:p|div|section|article|li|dt|dd|tr|pre|blockquote|table|br|h[1-6])$")
_HEADING = re.compile(r"#{1,6}[ \t]+(\S.*)")
_SEPARATORS = ("\n\n", "\n", ". ", "。", " ")


def detect_format(source: str) -> DocumentFormat:
    return FORMATS.get("." + source.rpartition(".")[2].lower(), "text")


def extract_text(content: str | bytes, document_format: DocumentFormat) -> str:
    """HTML is converted to Markdown headings and paragraphs."""
    from charset_normalizer import from_bytes

    if len(content) > MAX_FILE_BYTES:
        raise MoebusError("too_large", f"A file may have {MAX_FILE_BYTES // 2**20} MiB. Split this one.")
    if document_format == "pdf" and isinstance(content, bytes):
        text = _read_pdf(content)
    elif document_format == "html":
        text = _read_html(content)
    elif isinstance(content, str):
        text = content
    elif decoded := from_bytes(content, cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252"], threshold=0.5).best():
        text = str(decoded)
    else:
        raise MoebusError("invalid_request", "This is not text in UTF-8, UTF-16 or Windows-1252.")
    if len(text) > MAX_TEXT_CHARS:
        raise MoebusError("too_large", f"A document may have {MAX_TEXT_CHARS:,} characters. Split this one.")
    if not text.strip("\ufeff \t\r\n"):
        raise MoebusError("invalid_request", "The document has no text. A scanned PDF needs OCR first.")
    return text


def _read_pdf(content: bytes) -> str:
    from pypdf import PdfReader

    try:
        pages = [page.extract_text() for page in PdfReader(io.BytesIO(content)).pages]
    except Exception as error:  # pypdf raises many exception types for a corrupt file
        raise MoebusError("invalid_request", f"The PDF cannot be read: {error}") from error
    return "\n\n".join(pages).encode(errors="replace").decode()  # a font's map can yield half a surrogate pair


def _read_html(content: str | bytes) -> str:
    from bs4 import BeautifulSoup, Tag
    from bs4.element import NavigableString

    fragments = []
    pending: list[object] = [BeautifulSoup(content, "html.parser")]
    while pending:
        node = pending.pop()
        if isinstance(node, Tag) and node.name not in ("script", "style", "template", "nav", "noscript", "svg"):
            heading = node.name == "title" or re.fullmatch("h[1-6]", node.name)
            if heading or node.name == "pre":
                fragments.append(f"\n\n# {' '.join(node.text.split())}\n" if heading else f"\n```\n{node.text}\n```\n")
                continue
            suffix = "\n\n" if _BLOCKS.match(node.name) else " | " if node.name in ("td", "th") else ""
            fragments.append(suffix if suffix.isspace() else "")
            pending += [suffix, *reversed(node.contents)]
        elif type(node) is NavigableString:  # not a comment or a doctype
            fragments.append(re.sub(r"\s+", " ", node))
        elif type(node) is str:
            fragments.append(node)
    return re.sub(r"\n\s*\n ?", "\n\n", "".join(fragments))


def split_passages(text: str, title: str) -> Iterator[tuple[str, str]]:
    """Passages as (title, text). Each Markdown heading starts one, and is the title of those under it."""
    lines: list[str] = []
    fenced = has_body = False
    for line in text.removeprefix("\ufeff").splitlines():
        fenced ^= line.lstrip().startswith(("```", "~~~"))
        if not fenced and (heading := _HEADING.match(line)):
            if has_body:
                yield from _split_section(title, "\n".join(lines))
                lines, has_body = [], False
            title = heading[1].rstrip("# \t")[:MAX_TITLE_CHARS]
        elif line.strip():
            has_body = True
        lines.append(line.rstrip())
    yield from _split_section(title, "\n".join(lines))


def _split_section(title: str, text: str) -> Iterator[tuple[str, str]]:
    """Split every PASSAGE_CHARS at most, at the highest-priority separator in the chunk's second half."""
    start = 0
    while start < len(text):
        end = start + PASSAGE_CHARS
        if end < len(text):
            positions = (
                (text.rfind(separator, start + PASSAGE_CHARS // 2, end), separator) for separator in _SEPARATORS
            )
            end = next((index + len(separator) for index, separator in positions if index >= 0), end)
        if chunk := text[start:end].strip():
            yield title, chunk
        start = end
