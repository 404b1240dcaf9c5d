"""Finds the fsspec filesystem of a URL, with our corrections to those of the clouds."""

from __future__ import annotations

import importlib
from typing import Any, NamedTuple

import fsspec

from streamfmt.errors import MissingExtraError, OptionError, import_extra
from streamfmt.options import suggest
from streamfmt.storage.location import Location


class _Cloud(NamedTuple):
    package: str
    extra: str | None
    #: The module in this package, and the class in it, that correct the package's filesystem. The last of
    #: the class's protocols is one that only streamfmt uses.
    module: str
    class_name: str


_CLOUDS = {
    **dict.fromkeys(("s3", "s3a"), _Cloud("s3fs", None, "s3_filesystem", "CorrectedS3FileSystem")),
    **dict.fromkeys(("gs", "gcs"), _Cloud("gcsfs", "gcs", "gcs", "CorrectedGCSFileSystem")),
    **dict.fromkeys(("az", "abfs", "abfss"), _Cloud("adlfs", "azure", "azure", "CorrectedAzureFileSystem")),
    "hf": _Cloud("huggingface_hub", "hf", "hub", "CorrectedHubFileSystem"),
}


def check_protocols(location: Location) -> None:
    """Refuse a URL that no installed fsspec back end serves."""
    for link in _links(location):
        protocol, separator, _ = link.partition("://")
        if not separator and not protocol.isalpha():
            continue  # the local path that ends a chain
        if (cloud := _CLOUDS.get(protocol)) and cloud.extra and protocol not in fsspec.registry:
            import_extra(cloud.package, cloud.extra, location.url)
        try:
            fsspec.get_filesystem_class(protocol)
        except ValueError:
            raise OptionError(
                f"{location.url} has the unknown protocol {protocol!r}."
                f"{suggest(protocol, fsspec.available_protocols())} "
                "Give a path, or a URL that fsspec knows, such as s3://, gs://, az:// or https://."
            ) from None
        except ImportError as error:
            raise MissingExtraError(
                f"{location.url} needs a package that is not installed. {error}"
            ) from None


def open_filesystem(location: Location, **defaults: Any) -> tuple[Any, str]:
    """Return a location's filesystem, and its path there."""
    links, options = [], {**defaults, **location.options}
    for link in _links(location):
        protocol, separator, path = link.partition("://")
        ours = _corrected(protocol)
        links.append(ours + separator + path)
        if protocol in options:  # a chain's options are keyed by protocol
            options[ours] = options.pop(protocol)
    filesystem, root = fsspec.core.url_to_fs("::".join(links), **options)
    return filesystem, root


def _links(location: Location) -> list[str]:
    return location.root.split("::") if location.chained else [location.root]


def _corrected(protocol: str) -> str:
    """Return the protocol under which fsspec finds our subclass of a filesystem.

    It is a protocol of our own, so that other users of fsspec never get the subclass.
    """
    cloud = _CLOUDS.get(protocol)
    if cloud is None or not fsspec.get_filesystem_class(protocol).__module__.startswith(cloud.package):
        return protocol  # such as one for which the user has registered another library
    corrected = getattr(importlib.import_module(f"{__package__}.{cloud.module}"), cloud.class_name)
    fsspec.register_implementation(corrected.protocol[-1], corrected, clobber=True)
    return str(corrected.protocol[-1])
