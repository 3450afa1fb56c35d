"""Which checkpoint a folder stands for.

Transformers and Diffusers put the name of a variant, such as fp16, before the last suffix. So they
write model.fp16.safetensors, or model.safetensors.index.fp16.json and its shards. Older releases
of Diffusers put it before ".index".
"""

import errno
import os
import re
from collections.abc import Collection

from dlpack_bridge._storage.fields import brief
from dlpack_bridge._text import printable

_STEM = "(?:model|diffusion_pytorch_model)"
_OF_VARIANT = r"\.safetensors\.(?:index\..+|.+\.index)\.json"
_ONE_OF_SEVERAL = re.compile(r"-[0-9]+-of-(?!0*1\.)[0-9]+\.")
# The first of these that any name matches must match only that one. A dot in a name with another
# stem need not begin a variant, as in v1.safetensors and v1.5.safetensors.
_PREFERENCES = [
    re.compile(pattern)
    for pattern in (
        r"model\.safetensors\.index\.json",
        r".*\.safetensors\.index\.json",
        r"model\.safetensors",
        r"diffusion_pytorch_model\.safetensors",
        rf"{_STEM}(?:{_OF_VARIANT}|\.(?!.*-[0-9]+-of-[0-9]+\.).+\.safetensors)",
        rf".*(?:{_OF_VARIANT}|\.safetensors)",
    )
]


def _no_checkpoint(folder: str, reason: str) -> IsADirectoryError:
    return IsADirectoryError(errno.EISDIR, f"{printable(reason)}; name the file to load", folder)


def checkpoint_in(folder: str) -> str:
    """The path of the folder's index, or else of its one file. A default comes before a variant."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    for pattern in _PREFERENCES:
        if matches := list(filter(pattern.fullmatch, names)):
            break
    else:
        raise _no_checkpoint(folder, "The folder has no *.safetensors file and no index of any")
    found = matches
    if any(name.endswith(".json") for name in matches):
        found = [
            name for name in found if name.endswith(".json") or not _ONE_OF_SEVERAL.search(name)
        ]
    elif all(map(_ONE_OF_SEVERAL.search, matches)):
        raise _no_checkpoint(folder, f"The folder has the shard {matches[0]}, but no index")
    if len(found) > 1:
        raise _no_checkpoint(folder, f"The folder has several checkpoints, {brief.repr(found)}")
    return os.path.join(folder, found[0])


def check_unambiguous(folder: str, index: str, shards: Collection[str]) -> None:
    """Refuse a folder with both an index and model.safetensors, as either may be the stale one."""
    single = os.path.join(folder, "model.safetensors")
    if os.path.exists(single) and single not in shards:
        reason = f"The folder has both model.safetensors and {os.path.basename(index)}"
        raise _no_checkpoint(folder, reason)
