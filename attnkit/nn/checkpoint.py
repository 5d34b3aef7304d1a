"""The files of a model as Hugging Face stores it, whatever its architecture."""

import contextlib
import importlib
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from attnkit.utils import files
from attnkit.utils.errors import UnsupportedError

Source = str | os.PathLike[str]  # a name on the Hub, or a folder

_MAX_JSON_BYTES = 2**24
_WHOLE, _INDEX, _SHARDS = "model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors"
_ADAPTER = "adapter_config.json"
# With any of these, transformers builds another model than the rest of config.json describes.
_NOT_READ = ("quantization_config", "per_layer_config", "configuration_files")


def require(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnsupportedError(
            f"{module} cannot be imported; run pip install '.[models]' in a clone of attnkit"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    content = files.read_bounded(path, _MAX_JSON_BYTES)
    try:
        return {**json.loads(content)}
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot use {path}: {error}") from error


class Checkpoint:
    """A folder. For a model on the Hub, it is the snapshot of one commit, which is named after that commit.

    Files are downloaded as they are asked for, and by name, since a mirror of the Hub may not list them.
    """

    def __init__(self, source: Source) -> None:
        self.source, self.folder = source, Path(source).expanduser()
        self._is_on_hub = not self.folder.is_dir()
        if self._is_on_hub and (isinstance(source, os.PathLike) or self.folder.exists()):
            raise ValueError(f"{source} is not a folder")
        if self._is_on_hub:
            with self._hub() as hub:
                self.folder = Path(hub.hf_hub_download(source, "config.json")).parent

    def file(self, name: str) -> Path:
        """The path of that file, which need not exist."""
        if self._is_on_hub:
            self._download_if_present(name)
        return self.folder / name

    def read_optional(self, name: str) -> dict[str, Any] | None:
        return read_json(path) if (path := self.file(name)).exists() else None

    def read_config(self) -> dict[str, Any]:
        """Its config.json. Adapters, and settings that no architecture here supports, are refused."""
        if self.file(_ADAPTER).exists():
            raise ValueError(
                f"{self.source} has an {_ADAPTER}, and adapters are not applied; merge it into the weights"
            )
        saved = read_json(path := self.folder / "config.json")
        for name in _NOT_READ:
            if saved.get(name):
                raise ValueError(f"cannot use {path}: {name} is not supported")
        if not saved.get("is_causal", True):
            raise ValueError(f"cannot use {path}: is_causal must be true")
        return saved

    def tensors(self, config: Mapping[str, Any], prefix: str) -> "Tensors":
        """They are named without `prefix`, under which a model with a head keeps its base model."""
        places = defaultdict(list)
        for path in self._weight_files(config.get("transformers_weights")):
            with _opened(path) as file:
                for stored in file.keys():  # noqa: SIM118
                    places[_unwrapped(stored).removeprefix(prefix)].append((path, stored))
        return Tensors(self.source, dict(places))

    @contextlib.contextmanager
    def _hub(self) -> Iterator[ModuleType]:
        hub = require("huggingface_hub")
        try:
            yield hub
        except (OSError, ValueError) as error:
            raise OSError(f"{self.source} is not a folder, and cannot be fetched from the Hub: {error}") from error

    def _download_if_present(self, name: str) -> None:
        """A failed request raises. If it counted as an absent file, an adapter or settings would be silently lost."""
        errors = require("huggingface_hub.errors")
        with self._hub() as hub:
            # The cache also remembers which files the Hub lacks, so a second load does not ask for them again.
            if hub.constants.HF_HUB_OFFLINE or hub.try_to_load_from_cache(self.source, name, revision=self.folder.name):
                return
            try:
                hub.hf_hub_download(self.source, name, revision=self.folder.name)
            except errors.LocalEntryNotFoundError as error:
                # A mirror's plain 404 also arrives as this error.
                cause = error.__cause__
                if not (isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404):
                    hint = "To use only the files that are already downloaded, set HF_HUB_OFFLINE=1"
                    raise OSError(f"the request for {name} failed ({cause}). {hint}") from error
            except errors.EntryNotFoundError:
                pass  # the Hub says that the model has no such file

    def _weight_files(self, named: Any) -> list[Path]:
        """The file that the config names, or else the whole one, or else the index's shards, as in transformers."""
        if named is not None:
            (path,) = self._listed([named], "transformers_weights in config.json")
        elif not ((path := self.file(_WHOLE)).exists() or (path := self.file(_INDEX)).exists()):
            return self._numbered_shards()
        if path.suffix != ".json":
            return [path]
        if not isinstance(shards := read_json(path).get("weight_map"), dict) or not shards:
            raise ValueError(f"cannot use {path}: it has no weight_map")
        return self._listed(list(shards.values()), path.name)

    def _listed(self, names: list[Any], where: str) -> list[Path]:
        for name in names:
            if not isinstance(name, str) or Path(name).anchor or ".." in Path(name).parts:
                raise ValueError(f"{where} must name files inside {self.source}, got {name!r}")
        paths = {name: self.file(name) for name in sorted(set(names))}
        if missing := [name for name, path in paths.items() if not path.is_file()]:
            raise ValueError(f"{self.source} has no {missing[0]}, which {where} names")
        return list(paths.values())

    def _numbered_shards(self) -> list[Path]:
        """The shards of a model with no index. Their names must show that they are one whole set."""
        if self._is_on_hub:
            with self._hub() as hub:
                hub.snapshot_download(self.source, revision=self.folder.name, allow_patterns=_SHARDS)
        if not (paths := sorted(self.folder.glob(_SHARDS))):
            raise ValueError(f"{self.source} has no {_WHOLE} or {_INDEX}; weights in other formats are not read")
        names, count = [path.name for path in paths], len(paths)
        if names != [f"model-{i:05}-of-{count:05}.safetensors" for i in range(1, count + 1)]:
            raise ValueError(f"{self.source} has no {_INDEX}, and its shards are not one whole set: {', '.join(names)}")
        return paths


class Tensors(Mapping[str, np.ndarray]):
    """A checkpoint's tensors. Each is read from its file when it is asked for, and is not kept."""

    def __init__(self, source: Source, places: dict[str, list[tuple[Path, str]]]) -> None:
        self.source, self.places = source, places  # for each name, its files and its names there

    def __getitem__(self, name: str) -> np.ndarray:
        copies = []
        for path, stored in self.places[name]:
            with _opened(path) as file:
                copies.append(file.get_tensor(stored))
        if not all(np.array_equal(copies[0], other) for other in copies[1:]):
            raise ValueError(f"{self.source} holds the tensor {name} twice, with different values")
        return copies[0]

    def __contains__(self, name: object) -> bool:
        return name in self.places

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    safetensors = require("safetensors")
    try:
        with safetensors.safe_open(path, "np") as file:
            yield file
    except (safetensors.SafetensorError, OSError, TypeError, AttributeError) as error:  # the last two for a dtype
        raise ValueError(f"cannot read {path}: {error}") from error


def _unwrapped(name: str) -> str:
    """A tensor's name without the prefixes that torch.compile and DistributedDataParallel add."""
    return name.replace("_orig_mod.", "").removeprefix("module.")
