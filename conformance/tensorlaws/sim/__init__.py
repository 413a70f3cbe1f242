"""A simulated accelerator: a second ``torch.device`` that counts memory and exposes stream races.

Importing this package changes nothing. ``install()`` adds the device to the process.
"""

from tensorlaws.sim._install import install
from tensorlaws.sim._memory import capacity, fail_allocation
from tensorlaws.sim._ordering import RaceError

__all__ = ["RaceError", "capacity", "fail_allocation", "install"]
