"""From a YAML or JSON file in MONAI's bundle syntax to the transform that it describes."""

import json
import re
from pathlib import Path
from typing import Any

import monai.transforms
import yaml
from monai.bundle import ConfigParser

from monai_inv.batching.bundles import use_in_bundles
from monai_inv.cli.messages import one_line
from monai_inv.errors import MonaiInvError
from monai_inv.io.paths import has_suffix, naming
from monai_inv.trace.storage import without_duplicates
from monai_inv.transforms.compose import Compose

_SECTION = "preprocessing"


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        # PyYAML lets the last one win, so a forgotten "-" would swallow a transform.
        without_duplicates([(str(key.value), None) for key, _ in node.value])
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-3 as text.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)


def build_transform(path: Path) -> monai.transforms.Compose:
    """The pipeline in `path`. Short names are ours, and expressions in it are run."""
    with naming(path, "read"):
        config = _read(path)
        if isinstance(config, list) or (isinstance(config, dict) and "_target_" in config):
            config = {_SECTION: config}
        if not isinstance(config, dict) or _SECTION not in config:
            raise MonaiInvError(
                f"expected a list of `_target_` entries, or a bundle's config with `{_SECTION}`, got {config!r:.80}."
            )
        built = _instantiate(config)
        if not built and not callable(built):
            raise MonaiInvError("it lists no transform. Add entries such as {_target_: Spacing, pixdim: 1.5}.")
        return built if isinstance(built, Compose) else Compose(built)


def _read(path: Path) -> Any:
    is_json = has_suffix(path, (".json",))
    try:
        with path.open("rb") as file:
            return json.load(file, object_pairs_hook=without_duplicates) if is_json else yaml.load(file, _Loader)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        language = "JSON" if is_json else "YAML"
        raise MonaiInvError(
            f"it is not valid {language}: {error}. Check that it is the pipeline, correct it, and save it as UTF-8."
        ) from error


def _instantiate(config: dict) -> Any:
    use_in_bundles()
    try:
        return ConfigParser(config).get_parsed_content(_SECTION)
    except Exception as error:  # a config is code, so it can raise anything
        raise MonaiInvError(f"{one_line(error)} Check each `_target_` and its arguments.") from error
    finally:
        use_in_bundles(False)
