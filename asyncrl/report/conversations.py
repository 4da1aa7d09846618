"""The report's conversations, turn by turn."""

from base64 import b64encode
from html import escape
from pathlib import Path

from asyncrl.monitoring.transcript_layout import Block, blocks, title
from asyncrl.report.digest import sample_transcripts
from asyncrl.storage.plain_data import shorten
from asyncrl.storage.run_folder import RunFolder
from asyncrl.storage.transcripts import Transcript, Transcripts
from asyncrl.utils.terminal import escape_control_chars

BLOCKS, LENGTH, LABEL_LENGTH = 120, 24_000, 200  # the most of one conversation; the lengths are characters
THUMBNAILS = 12  # the most of one conversation

CONVERSATIONS_HEAD = """<p>Episodes drawn evenly from each run. Long ones are cut here, and
<code>asyncrl show</code> prints them whole.</p>
<input id="find-conversation" type="search" placeholder="Show only those with..." aria-label="Search">"""


def conversations(folder: str | Path, name: str) -> str:
    stored = RunFolder(folder).transcripts
    shown = "".join(_conversation(each, stored) for each in sample_transcripts(folder))
    return shown and f"<div><h3>{escape(name)}</h3>{shown}</div>"


def _conversation(transcript: Transcript, stored: Transcripts) -> str:
    parts = list(blocks(transcript))
    if (extra := len(parts) - BLOCKS) > 0:
        parts[BLOCKS // 2 : -BLOCKS // 2] = [Block("heading", f"[... {extra:,} messages and headings ...]")]
    length = _longest_allowed([len(each.text) for each in parts])
    digests = list(dict.fromkeys(digest for each in parts for digest in each.images))[:THUMBNAILS]
    thumbnails = {digest: jpeg for digest in digests if (jpeg := stored.thumbnail(digest))}
    body = "".join(_block(each, length, thumbnails) for each in parts)
    html = f'<details class="conversation"><summary>{escape(title(transcript))}</summary>{body}</details>'
    return escape_control_chars(html)  # a browser would hide them, or let them reverse the text


def _longest_allowed(lengths: list[int]) -> int:
    """Short texts stay whole, and the long ones share what is left of LENGTH."""
    left = LENGTH
    for done, length in enumerate(sorted(lengths)):
        if length > (share := left // (len(lengths) - done)):
            return share
        left -= length
    return LENGTH


def _block(block: Block, length: int, thumbnails: dict[str, bytes]) -> str:
    label = escape(shorten(block.label, LABEL_LENGTH))
    if block.kind == "heading":
        return f"<h4>{label}</h4>"
    text = escape(shorten(block.text, length), quote=False)
    encoded = (b64encode(thumbnails[each]).decode() for each in block.images if each in thumbnails)
    images = "".join(f'<img alt="A thumbnail" src="data:image/jpeg;base64,{each}"> ' for each in encoded)
    # HTML drops the line break after <pre>.
    return f'<div class="{block.kind}"><small>{label}</small><pre>\n{text}</pre>{images}</div>'
