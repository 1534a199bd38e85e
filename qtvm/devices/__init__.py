"""Where a build runs and is timed: this machine, qemu, or a board."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from qtvm.compiler.targets import Target
    from qtvm.devices.device import Device


@contextmanager
def open_device(target: "Target", address: str | None = None) -> Iterator["Device"]:
    """The board at `address`; or else this machine if it can run `target`, and qemu if not."""
    # TVM takes seconds to import, and checking an address does not need it.
    from qtvm.devices import boards, emulator
    from qtvm.devices.device import ThisMachine

    device: Device
    if address is not None:
        device = boards.connect(target, address)
    else:
        device = ThisMachine() if target.runs_here else emulator.Emulator(target)
    with closing(device):
        yield device
