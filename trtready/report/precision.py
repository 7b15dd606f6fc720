"""What a conversion to half precision did."""

from dataclasses import dataclass


@dataclass
class Precision:
    """The outcome of `--precision`."""

    type: str
