"""Makes `import mooncake` give kvferry's package, even if Mooncake's own wheel is installed too.

A `.pth` file imports this as Python starts, so it loads nothing more until `mooncake` is asked for.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

_FOLDER = os.path.join(os.path.dirname(__path__[0]), "kvferry", "compat", "mooncake")


def spec() -> "ModuleSpec | None":
    """Our modules come first, and any others, such as `mooncake.pg`, from Mooncake's folder."""
    from importlib.util import spec_from_file_location

    others = filter(os.path.isdir, (os.path.join(it, "mooncake") for it in sys.path if it))
    return spec_from_file_location(
        "mooncake",
        os.path.join(_FOLDER, "__init__.py"),
        submodule_search_locations=[_FOLDER, *others],
    )


class Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        is_ours = name == "mooncake" and os.environ.get("KVFERRY_AS_MOONCAKE") != "0"
        return spec() if is_ours else None


sys.meta_path.insert(0, Finder)
