"""Finding a model's files, in a folder or on the Hugging Face hub."""

import importlib
import json
from functools import cached_property
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any

from .._native import Error


def require(library: str) -> ModuleType:
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise Error(f"models need {library}; install ascend-runner[models] ({error})") from None


class ModelFiles:
    """Hub files are downloaded one by one, so a refused model costs only its configuration."""

    def __init__(self, model: str | PathLike[str]) -> None:
        if not isinstance(model, str | PathLike):
            raise Error(f"model: given {model!r}, expected a folder or a Hugging Face name")
        self.name = str(model)
        try:
            folder = Path(model).expanduser()
            self._folder = folder if folder.is_dir() else None
        except (OSError, RuntimeError) as error:
            raise Error(f"cannot open the model {model}: {error}") from None
        is_path = not isinstance(model, str) or model.startswith((".", "/", "~"))
        if not self._folder and (is_path or folder.exists()):
            raise Error(f"{model} is not a folder; expected one with config.json and the weights")

    def find(self, name: str) -> Path | None:
        if self._folder:
            return self._folder / name if (self._folder / name).is_file() else None
        hub = require("huggingface_hub")
        try:
            return Path(hub.hf_hub_download(self.name, name))
        except hub.errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # The hub's errors share no base class.
            is_known_absent = hub.errors.LocalEntryNotFoundError
            if isinstance(error, is_known_absent) and name != "config.json":
                return None  # Offline, a model that is in the cache still loads.
            reason = " ".join(str(error).split())
            raise Error(
                f"{self.name} is not a folder, and its {name} could not be downloaded: {reason}"
            ) from None

    def path(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise Error(f"{self.name} has no {name}")

    @cached_property
    def slim_description(self) -> Path | None:
        """msModelSlim's list of each tensor's scheme. Older releases put a scheme in its name."""
        named = sorted(self._folder.glob("quant_model_description_*.json")) if self._folder else []
        if (usual := self.find("quant_model_description.json")) or len(named) < 2:
            return usual or next(iter(named), None)
        raise Error(f"{self.name} has both {named[0].name} and {named[1].name}, expected one")

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file that a model may lack."""
        return read_json(path) if (path := self.find(name)) else {}


def read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise Error(f"cannot read {path}: {error}") from None
    if not isinstance(contents, dict):
        raise Error(f"{path} holds a {type(contents).__name__}, expected a JSON object")
    return contents
