"""The chat templates of published models, from TRL's wheel."""

from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from asyncrl.models.chat import Chat
from tests.helpers.tiny_models import make_tokenizer

_FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
TEMPLATES = {
    path.stem: path.read_text() for path in sorted(_FOLDER.glob("*.jinja")) if "_training" not in path.stem
}


@cache
def chat_for(name):
    return Chat(make_tokenizer(TEMPLATES[name]))
