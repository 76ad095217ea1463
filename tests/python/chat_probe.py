"""Runs tests/chat/probe.cpp, and finds the real chat templates that the installed trl package holds."""

import importlib.util
import json
import subprocess
from pathlib import Path


def probe(bin_dir, requests):
    command = [bin_dir / "chat_probe"]
    return json.loads(subprocess.check_output(command, input=json.dumps(requests).encode(), timeout=300))


def real_templates():
    """The templates by name. One whose name ends in _training is TRL's version of another, with generation tags."""
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return {file.stem: file for file in sorted(folder.glob("*.jinja"))}
