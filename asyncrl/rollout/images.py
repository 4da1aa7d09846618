"""The images of one group. Its episodes share them, so each is read and processed once."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from asyncrl.data.image_parts import Part, images_of, is_remote, text_of
from asyncrl.errors import ConfigError
from asyncrl.models.chat import Chat
from asyncrl.models.image_marks import Processed, find_spans, make_mark
from asyncrl.models.tool_calls import Message, normalise
from asyncrl.types import ImageSpan

if TYPE_CHECKING:
    from asyncrl.data.image_files import ImageFile

_NOT_SHOWN = "the model was given an image, but was started for text only; pass --images, or set images=True"
_THREADS = ThreadPoolExecutor(4, "image")


class GroupImages:
    def __init__(self, folder: str = "", *, fetch: bool = False, leave_out: bool = False) -> None:
        """Relative paths start from `folder`."""
        self.by_number: dict[int, Processed] = {}
        self._folder, self._fetch, self._leave_out = folder, fetch, leave_out
        self._reading: dict[str | int, asyncio.Future[str]] = {}  # by path or URL, or by the object's id
        self._marks: dict[str, asyncio.Future[str]] = {}  # by digest

    async def mark(self, messages: Sequence[Message], chat: Chat) -> list[Message]:
        """Writes each image as a mark in its message's text; see `image_marks`. Other messages stay."""
        return [await self._marked(normalise(each), chat) if images_of([each]) else each for each in messages]

    def find(self, prompt: tuple[int, ...], chat: Chat) -> tuple[tuple[int, ...], tuple[ImageSpan, ...]]:
        """Returns the tokens that the model gets, and its images."""
        if not self.by_number or not chat.images:
            return prompt, ()
        return find_spans(prompt, self.by_number, chat.images.syntax)

    async def _marked(self, message: Message, chat: Chat) -> Message:
        if self._leave_out:
            return message | {"content": text_of(message["content"])}
        if not chat.images:
            raise ConfigError(_NOT_SHOWN)
        texts = await asyncio.gather(*(self._part(part, chat) for part in message["content"]))
        return message | {"content": "".join(texts)}

    async def _part(self, part: Part, chat: Chat) -> str:
        if "text" in part:
            return str(part["text"])
        source = part["image"]
        key = source if isinstance(source, str) else id(source)
        if key not in self._reading:
            self._reading[key] = asyncio.ensure_future(self._read(source, chat))
            if not is_remote(source):  # a file or a PIL image may have changed by the next turn
                self._reading[key].add_done_callback(lambda _: self._reading.pop(key))
        return await asyncio.shield(self._reading[key])

    async def _read(self, source: Any, chat: Chat) -> str:
        from asyncrl.data.image_files import read_image

        def read() -> tuple["ImageFile", str]:
            file = read_image(source, self._folder, fetch=self._fetch)
            return file, file.digest()

        file, digest = await asyncio.get_running_loop().run_in_executor(_THREADS, read)
        if digest not in self._marks:
            self._marks[digest] = asyncio.ensure_future(self._process(file, digest, chat))
        return await self._marks[digest]

    async def _process(self, file: "ImageFile", digest: str, chat: Chat) -> str:
        processor: Any = chat.images
        loop = asyncio.get_running_loop()
        processed = await loop.run_in_executor(_THREADS, lambda: processor(file.decode(), digest))
        self.by_number[number := -1 - len(self.by_number)] = processed
        return make_mark(number, processed.expansion)
