"""Find which layers lie inside each loop and conditional. TensorRT marks only their boundaries."""

from collections import defaultdict
from dataclasses import dataclass, field

from trtready.backends.tensorrt.readback.network import Layer, Network, Tensor

_ENTRIES = ("RECURRENCE", "ITERATOR", "CONDITIONAL_INPUT")


@dataclass(eq=False)
class Region:
    """A loop or a conditional. `inside` holds its entries and all that depends on them, nested regions included."""

    boundary: list[Layer] = field(default_factory=list)
    inside: set[Layer] = field(default_factory=set)
    needs: list[Tensor] = field(default_factory=list)

    def of_kind(self, kind: str) -> list[Layer]:
        return [layer for layer in self.boundary if layer.kind == kind]


def find_regions(network: Network) -> dict[Layer, Region]:
    """The region of each boundary layer."""
    numbered: defaultdict[int, Region] = defaultdict(Region)
    regions: dict[Layer, Region] = {}
    users: defaultdict[Tensor | None, list[Layer]] = defaultdict(list)
    for layer in network.layers:
        for tensor in layer.inputs:
            users[tensor].append(layer)
        number = layer.attributes.get("loop", layer.attributes.get("conditional"))
        if number is not None:
            regions[layer] = numbered[number]
            numbered[number].boundary.append(layer)
    order = {layer: index for index, layer in enumerate(network.layers)}
    for region in numbered.values():
        pending = [layer for layer in region.boundary if layer.kind in _ENTRIES]
        region.inside.update(pending)
        while pending:
            for user in (user for tensor in pending.pop().outputs for user in users[tensor]):
                if user not in region.inside and regions.get(user) is not region:
                    reached = regions[user].boundary if user in regions else [user]
                    region.inside.update(reached)
                    pending += reached
        layers = sorted(region.inside.union(region.boundary), key=order.__getitem__)
        made = {tensor for layer in layers for tensor in layer.outputs}
        region.needs = [tensor for layer in layers for tensor in layer.inputs if tensor and tensor not in made]
    return regions
