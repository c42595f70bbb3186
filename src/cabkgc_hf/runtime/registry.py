"""Plugin registries that import a package's modules, so a new class needs only a new file."""

import pkgutil
from collections.abc import Iterable
from importlib import import_module
from typing import Generic, TypeVar

from cabkgc_hf.errors import CabKgcError

Member = TypeVar("Member")


class Registry(Generic[Member]):
    """A mapping from names to classes, which register themselves when they are imported.

    Args:
        description: What the members are called in error messages.
        package: The package whose modules are imported before the first lookup.
    """

    def __init__(self, description: str, package: str) -> None:
        self._description, self._package, self._is_loaded = description, package, False
        self._members: dict[str, Member] = {}

    def add(self, name: str, member: Member) -> None:
        """Register `member` under `name`."""
        self._members[name] = member

    def get_all(self) -> list[Member]:
        """Return all members, sorted by name."""
        self._import_modules()
        return self.get_by_names(sorted(self._members))

    def get_by_names(self, names: Iterable[str]) -> list[Member]:
        """Return the members called `names`, or raise a CabKgcError for an unknown name."""
        self._import_modules()
        try:
            return [self._members[name] for name in names]
        except KeyError as error:
            raise CabKgcError(
                f"Unknown {self._description} {error}. Choose from "
                f"{', '.join(sorted(self._members))}; "
                "or import the module that defines it, or upgrade cabkgc-hf."
            ) from None

    def _import_modules(self) -> None:
        if not self._is_loaded:
            for module in pkgutil.iter_modules(import_module(self._package).__path__):
                import_module(f"{self._package}.{module.name}")
            self._is_loaded = True
