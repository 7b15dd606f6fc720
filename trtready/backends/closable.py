"""The base of whatever holds a process or a device until it is closed."""

from abc import ABC, abstractmethod
from typing import Self


class Closable(ABC):
    """Closes itself at the end of a `with` block."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
