import os
from pathlib import Path

import pytest


def gsm8k_folder():
    folder = Path(os.environ.get("GSM8K_DIR", "data/gsm8k"))
    if not folder.is_dir():
        pytest.skip("set GSM8K_DIR to a folder with GSM8K's train.jsonl and test.jsonl")
    return folder
