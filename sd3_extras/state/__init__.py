"""Whatever a script keeps on its agent, buffer and wrappers, as plain data and back again.

The data are numbers, text, tensors, lists and dictionaries, which load without running any code. Each part of the state
has a path, such as `agent.noise.mean`, and is saved by how it differs from what a new run has at that path. So a
function needs no saving, and a value that training never changed follows the flags of the start that loads it.
"""

from typing import Any

from sd3_extras.script import Script
from sd3_extras.state.packing import Packer
from sd3_extras.state.parts import Part, named_constants
from sd3_extras.state.unpacking import Unpacker


class State:
    """The attributes of some owners. Make it before they train or load anything, as it notes what a new run has."""

    def __init__(
        self,
        script: Script,
        device: str,
        owners: dict[str, Any],
        elsewhere: dict[str, Any] | None = None,
        for_acting: bool = False,
    ) -> None:
        """What is saved `elsewhere`, by path, is only referred to. `for_acting` leaves out what only learning needs."""
        self.script = script
        self.device = device
        self.owners = owners
        self.roots = owners | (elsewhere or {})
        self.for_acting = for_acting
        self.initial: dict[str, Part] = named_constants(script)
        self.at_the_start = self.packer(surveying=True)

    def packer(self, surveying: bool = False) -> Packer:
        """A packer that has gone through the owners as they now are."""
        packer = Packer(self.script, self.device, self.initial, self.roots, self.for_acting, surveying)
        packer.pack_owners(self.owners)
        return packer

    def load(self, packed: dict[str, Any]) -> list[str]:
        """Give the owners their saved attributes, and return the paths of those that have no place in this script."""
        unpacker = Unpacker(self.script, self.device, self.initial, self.roots)
        for name, owner in self.owners.items():
            unpacker.unpack_attributes(packed.get(name, {}), owner, name)
        return unpacker.dropped
